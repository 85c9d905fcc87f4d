"""Under `agl host --record`, a reward reaches its own user's turns, and memory stays flat."""

import asyncio
import contextlib
import gc
import itertools

import aiohttp
import pytest
from harness import picture, say, vllm_reply

from agl._cli.arguments import parse_arguments
from agl._cli.host import HostCommand
from agl._contracts import images
from agl.plugin import read_run

RETRY = {"X-Stainless-Retry-Count": "1"}


class Host:
    def __init__(self, server, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self._command = ["host", "m", "--set", f"endpoint={server.url}", "--port", "0"]

    @contextlib.asynccontextmanager
    async def running(self, record=True):
        args = parse_arguments([*self._command, *["--record", str(self.folder)] * record])
        serving = asyncio.create_task(HostCommand().run(args))
        while not (url := self._capsys.readouterr().out.strip()) and not serving.done():
            await asyncio.sleep(0.01)
        try:
            async with aiohttp.ClientSession(f"{url}/") as self._session:
                yield
        finally:
            serving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await serving

    async def post(self, path, body, headers=None):
        async with self._session.post(path, json=body, headers=headers) as response:
            return await response.json()

    async def rewarded(self, *ids):
        """Gives the nth id the reward n. For each, what was said in the turns that it reached."""
        for reward, id in enumerate(ids):
            assert await self.post("rewards", {"id": id, "reward": reward}) == {"reward": reward}
        self.calls = {each.rollout.reward: each.calls for each in await read_run(self.folder)}
        return [
            [call.model_call["messages"][-1]["content"] for call in self.calls[reward]]
            for reward in range(len(ids))
        ]


class User:
    def __init__(self, host, path="chat/completions", headers=None, **fields):
        self._host, self._path, self._fields, self._history = host, path, fields, []
        self._headers = headers or {}

    async def send(self, text, headers=()):
        """The reply is lost."""
        body = {"input" if self._path == "responses" else "messages": self._history + say(text)}
        return await self._host.post(self._path, body | self._fields, self._headers | dict(headers))

    async def say(self, text, headers=()):
        reply = await self.send(text, headers)
        self._history += say(text) + (
            reply.get("output")
            or [reply["choices"][0]["message"] if "choices" in reply else _turn(reply)]
        )
        return reply["id"]


def _turn(message):
    return {"role": "assistant", "content": message["content"]}


@pytest.fixture
def host(server, tmp_path, capsys):
    return Host(server, tmp_path / "use", capsys)


@pytest.mark.parametrize(
    "identity",
    [
        lambda name: {"user": name},
        lambda name: {"headers": {"AGL-Conversation": name}},
        lambda name: {"path": "responses", "safety_identifier": name},
        lambda name: {"path": "messages", "metadata": {"user_id": name}},
    ],
)
async def test_users_who_say_who_they_are_keep_all_their_turns(host, identity):
    ann, bob = User(host, **identity("ann")), User(host, **identity("bob"))
    async with host.running():
        firsts = [await ann.say("hi"), await bob.say("hi")]
    async with host.running():
        await ann.say("Ann")
        await bob.send("Bob")
        await bob.say("Bob", RETRY)
        assert await host.rewarded(*firsts) == [["hi", "Ann"], ["hi", "Bob"]]


@pytest.mark.parametrize("record", [True, False])
async def test_a_previous_response_id_names_its_conversation(host, server, record):
    async with host.running(record):
        firsts = [(await host.post("responses", {"input": "hi"}))["id"] for _ in range(2)]
        for id, name in zip(firsts, ("Ann", "Bob"), strict=True):
            await host.post("responses", {"input": name, "previous_response_id": id})
        assert [each["content"] for each in server.bodies[-1]["messages"]] == [
            "hi",
            "re: hi",
            "Bob",
        ]
        assert not record or await host.rewarded(*firsts) == [["hi", "Ann"], ["hi", "Bob"]]


async def test_where_histories_are_the_same_a_reward_covers_only_certain_turns(host):
    ann, bob = User(host), User(host)
    async with host.running():
        await ann.say("hi")
    async with host.running():
        first = await bob.say("hi")
        for user, text in ((ann, "help"), (bob, "help"), (ann, "Ann"), (bob, "Bob")):
            await user.say(text)
        last = await bob.say("thanks")
        assert await host.rewarded(first, last) == [["hi"], ["Bob", "thanks"]]


async def test_a_user_who_writes_on_after_a_reward_does_not_join_another(host):
    ann, bob = User(host), User(host)
    async with host.running():
        anns = await ann.say("hi")
        await host.rewarded(anns)
        bobs = await bob.say("hi")
        await ann.say("Ann")
        assert await host.rewarded(anns, bobs) == [["hi"], ["hi"]]


async def test_an_opening_whose_first_try_never_came_does_not_take_anothers_turns(host):
    ann, bob = User(host), User(host)
    async with host.running():
        await ann.say("hi")
        bobs = await bob.say("hi", RETRY)
        await ann.say("Ann")
        assert await host.rewarded(bobs) == [["hi"]]


@pytest.mark.parametrize(
    ("retried", "first", "again"),
    [
        ("two", {}, {}),
        ("two", {}, RETRY),
        ("one", {}, RETRY),
        ("one", *[{"Idempotency-Key": "k"}] * 2),
    ],
)
@pytest.mark.parametrize("fails", [False, True])
async def test_a_retried_call_stays_in_its_conversation(host, server, retried, first, again, fails):
    user, received, numbers = User(host), [], itertools.count()
    async with host.running():
        for text in ("one", "two", "three"):
            if text == retried:
                server.script = (lambda body: (400, {})) if fails else vllm_reply
                await user.send(text, first)
            server.script = lambda body: vllm_reply(body, str(next(numbers)))
            received.append(await user.say(text, again if text == retried else {}))
        assert await host.rewarded(received[1]) == [["one", "two", "three"]]
    assert [f"chatcmpl-{call.id}" for call in host.calls[0]] == received
    assert len(host.calls) == 1


@pytest.mark.parametrize("record", [True, False])
async def test_memory_is_capped_in_bytes(host, server, record, monkeypatch):
    monkeypatch.setattr("agl._gateway.hosting._CACHE_BYTES", 100_000)
    monkeypatch.setattr(images, "_in_memory", held := type(images._in_memory)())
    server.script = lambda body: vllm_reply({"messages": say("")})
    async with host.running(record):
        for seed in range(20):
            url = picture(seed, (100, 100))  # of 40 kB
            await User(host, "responses").say([{"type": "input_image", "image_url": url}])
        gc.collect()
        assert 0 < len(held) <= 3
