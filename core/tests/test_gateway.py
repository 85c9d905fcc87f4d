import asyncio
import gc
import json
import threading
import time
import tracemalloc

import openai
import pytest
from harness import ModelServer, Stored, ask, evaluate, post, run_agl, say, text_of, vllm_reply

import agl

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def client(llm, **options):
    return openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, **options)


def passes(stored):
    assert [rollout.error for rollout in stored.rollouts if rollout.error] == []
    return stored


def test_every_kind_of_call_is_answered_and_recorded(server, tmp_path):
    server.script = lambda body: vllm_reply(body, tool_calls=[CALL] if "tools" in body else None)
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object"}}}

    def solve(task, llm):
        chat = client(llm).chat.completions
        assert [model.id for model in client(llm).models.list()] == [llm.model] == ["scripted"]
        assert len(chat.create(model="any", messages=say("n"), n=2, stop="!").choices) == 2
        chat.create(model="any", messages=say("json"), response_format=wanted)
        usage = {"include_usage": True}
        with chat.stream(model="any", messages=say("stream"), stream_options=usage) as stream:
            reply = stream.get_final_completion()
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (
            "re: stream",
            11,
        )
        chunks = chat.create(model="any", messages=say("tool"), tools=[TOOL], stream=True)
        (call,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
        assert (call.index, call.function.arguments) == (0, '{"a": 1}')
        return ask(llm, "bare") == "re: bare"

    stored = passes(evaluate(solve, server, tmp_path))
    words = ["n", "n", "json", "stream", "tool", "bare"]
    assert [text_of(triplet) for triplet in stored.triplets] == [f"re: {word}" for word in words]
    assert (server.bodies[0]["stop"], server.bodies[1]["response_format"]) == (["!"], wanted)
    assert all(body["return_token_ids"] and body["model"] == "scripted" for body in server.bodies)


def test_a_reply_that_the_client_gave_up_on_is_not_kept(server, tmp_path):
    def first_is_slow(body):
        if len(server.bodies) == 1:
            time.sleep(3)
            return vllm_reply(body, "never received")
        return vllm_reply(body)

    server.script = first_is_slow

    def solve(task, llm):
        for _ in range(2):
            client(llm, timeout=2).chat.completions.create(model="m", messages=say("same"))
        time.sleep(1.5)
        return 1

    assert [text_of(t) for t in evaluate(solve, server, tmp_path).triplets] == ["re: same"] * 2


@pytest.mark.parametrize(
    ("first", "again"),
    [({}, {"X-Stainless-Retry-Count": "1"}), ({"Idempotency-Key": "k"}, {"Idempotency-Key": "k"})],
)
def test_a_retry_replaces_a_reply_that_was_lost_on_its_way(server, tmp_path, first, again):
    server.script = lambda body: vllm_reply(body, str(len(server.bodies)))

    def solve(task, llm):
        for headers in ({}, first, again):
            post(llm, {"messages": say("same")}, headers)
        return 1

    assert [text_of(t) for t in evaluate(solve, server, tmp_path).triplets] == ["1", "3"]
    assert len({body["seed"] for body in server.bodies}) == 3


def test_step_and_agent_rewards_reach_their_calls(server, tmp_path):
    def solve(task, llm):
        with agl.agent("plan"):
            ask(llm, "a")
            agl.emit_reward(0.25)
        with agl.agent("write"):
            ask(llm, "b")
            ask(llm, "c")
        agl.emit_reward(-0.5)
        agl.emit_reward(2, agent="write")
        ask(llm, "d")
        return agl.emit_reward(10) if task else 10

    stored = evaluate(solve, server, tmp_path, [{}, {"emits its outcome": 1}])
    expected = [("plan", 10.25), ("write", 12), ("write", 11.5), (None, 10)]
    assert [(t.agent, t.reward) for t in stored.triplets] == expected * 2


def test_parallel_agents_keep_their_own_names_and_step_rewards(server, tmp_path):
    shared = openai.AsyncOpenAI()

    async def solve(task):
        both_answered = asyncio.Barrier(2)

        async def branch(name, reward):
            with agl.agent(name):
                await shared.chat.completions.create(model="m", messages=say(name))
                await both_answered.wait()
                agl.emit_reward(reward)

        await asyncio.gather(branch("左\r\nX: y", 1), branch("right", 2))
        return 0

    triplets = passes(evaluate(solve, server, tmp_path)).triplets
    assert {(t.agent, text_of(t), t.reward) for t in triplets} == {
        ("左\r\nX: y", "re: 左\r\nX: y", 1),
        ("right", "re: right", 2),
    }


def test_a_client_with_its_own_base_url_is_left_alone(server, tmp_path):
    with ModelServer() as judge:
        own = openai.OpenAI(base_url=judge.url, api_key="judge-key")

        def solve(task):
            own.chat.completions.create(model="judge", messages=say("grade"))
            return 1

        stored = passes(evaluate(solve, server, tmp_path))
    assert (judge.keys, server.bodies, stored.triplets) == (["Bearer judge-key"], [], [])


def test_an_sdk_that_the_agent_imports_late_is_routed_and_no_other_is_imported(server, tmp_path):
    (tmp_path / "late.py").write_text(
        "import sys\n"
        "def solve(task):\n"
        "    import openai\n"
        "    openai.OpenAI().responses.create(model='any', input='hello')\n"
        "    return 'anthropic' not in sys.modules\n"
    )
    with ModelServer() as unrouted, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", unrouted.url)
        stored = evaluate(f"{tmp_path}/late.py:solve", server, tmp_path, [{}] * 4, adapters=[])
    assert (stored.result.mean_reward, len(stored.triplets), unrouted.bodies) == (1, 4, [])


@pytest.mark.parametrize(("setting", "used"), [(0.5, (0.5, 1, None)), (None, (1.7, 0.3, 2))])
def test_the_runs_temperature_comes_before_the_agents(server, tmp_path, setting, used):
    def solve(task, llm):
        return len(ask(llm, "hi", temperature=1.7, top_p=0.3, presence_penalty=2, max_tokens=50))

    stored = evaluate(solve, server, tmp_path, val_temperature=setting, max_tokens=20)
    (body,) = server.bodies
    assert (body["temperature"], body["top_p"], body.get("presence_penalty")) == used
    assert (stored.triplets[0].temperature, body["max_tokens"]) == (used[0], 20)


def test_bad_requests_get_errors_that_name_the_cause(server, tmp_path):
    ended = []

    def solve(task, llm):
        for body, words in (
            (b"{oops", "Invalid JSON"),
            (b"[" * 5000, "levels deep"),
            (("[" * 50 + "]" * 50).encode("utf-16"), "Invalid JSON"),
            (b'{"seed": ' + b"9" * 5000 + b"}", "Invalid JSON"),
            ({"messages": say("x"), "temperature": float("nan")}, "temperature: "),
            ({"messages": ["x"]}, "messages.0: Input should be an object"),
            ({"messages": []}, "messages"),
            ({"messages": [{"role": "king"}]}, "messages.0.role"),
            ({"messages": say("x"), "n": 0}, "n:"),
        ):
            status, reply = post(llm, body)
            assert (status, words in reply["error"]["message"]) == (400, True), reply
        assert post(llm, {}, path="/embeddings")[0] == 404
        for key in ("wrong", *ended):
            assert post(agl.LLM(llm.base_url, key, "m"), {"messages": say("x")})[0] == 401
        ended.append(llm.api_key)
        return 1

    passes(evaluate(solve, server, tmp_path, [{}, {}], concurrency=1))
    assert server.bodies == []


def test_using_up_calls_fails_the_task_without_a_retry(server, tmp_path):
    def solve(task, llm):
        while post(llm, {"messages": say("again")})[0] == 200:
            pass
        return 1

    stored = evaluate(solve, server, tmp_path, max_calls=4)
    assert stored.result.failures == {"call_limit_exceeded": 1}
    assert (len(stored.triplets), len(stored.attempts[0])) == (4, 1)


def test_an_overlong_prompt_fails_the_task_unless_the_agent_recovers(server, tmp_path):
    too_long = (400, {"error": {"message": "This model's maximum context length is 9 tokens"}})
    server.script = lambda body: too_long if body["messages"] == say("long") else vllm_reply(body)

    def solve(task, llm):
        status, reply = post(llm, {"messages": say("long")})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        return len(ask(llm, "short")) if task else 0

    stored = evaluate(solve, server, tmp_path, [{}, {"recovers": 1}])
    assert [r.dropped for r in stored.rollouts] == ["context_length_exceeded", None]


def test_a_dead_model_server_is_retried_and_then_named(tmp_path):
    with ModelServer() as server:
        pass
    result = evaluate(
        lambda task, llm: len(ask(llm, "x")), server, tmp_path, [{}] * 9, endpoint_retries=1
    ).result
    assert f"{server.url.removesuffix('/v1')} failed 2 times" in result.error
    assert result.succeeded == 0


def test_a_server_fault_that_the_agent_swallows_is_not_a_zero(server, tmp_path):
    server.script = lambda body: (500, {}) if len(server.bodies) <= 3 else vllm_reply(body)

    def solve(task, llm):
        return post(llm, {"messages": say("x")})[0] == 200

    stored = evaluate(solve, server, tmp_path, endpoint_retries=1)
    assert [attempt.reason for attempt in stored.attempts[0]] == ["engine_error", None]
    assert stored.result.mean_reward == 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda reply: reply["choices"][0].pop("token_ids"), "no `token_ids`"),
        (lambda reply: reply.pop("prompt_token_ids"), "no `prompt_token_ids`"),
        (lambda reply: reply["choices"][0]["token_ids"].pop(), "fewer `token_ids`"),
        (lambda reply: reply["choices"][0].pop("logprobs"), "`logprobs`"),
    ],
)
def test_missing_token_ids_are_named_and_never_trained_on(
    server, tmp_path, monkeypatch, spoil, words
):
    server.script = lambda body: (spoil(reply := vllm_reply(body)), reply)[1]

    def solve(task, llm):
        return len(ask(llm, "x"))

    stored = evaluate(solve, server, tmp_path)
    assert (stored.result.succeeded, stored.triplets) == (1, [])
    printed = run_agl("triplets", tmp_path / "run")
    assert (printed.returncode, printed.stdout, words in printed.stderr) == (1, "", True)

    use_algorithm(monkeypatch)
    trainer = agl.Trainer(model="m", endpoint=server.url, algorithm="collect", run=tmp_path / "t")
    with pytest.raises(agl.AGLError, match=words):
        trainer.fit(solve, [{}])
    assert Stored(tmp_path / "t").metrics == {}


def test_a_strict_server_is_asked_again_without_our_additions(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_ENDPOINT_KEY", "secret-key")
    refusal = (400, {"error": {"message": "Unknown parameter: 'return_token_ids'."}})
    server.script = lambda body: refusal if "return_token_ids" in body else vllm_reply(body)
    stored = evaluate(lambda task, llm: len(ask(llm, "x") + ask(llm, "y")), server, tmp_path)
    assert stored.result.succeeded == 1
    assert server.keys == ["Bearer secret-key"] * 3
    assert not any(b"secret-key" in path.read_bytes() for path in (tmp_path / "run").iterdir())


def test_two_runs_on_one_machine_get_separate_ports(server, tmp_path):
    both, urls = threading.Barrier(2, timeout=60), set()

    def solve(task, llm):
        both.wait()
        urls.add(llm.base_url)
        return len(ask(llm, "x"))

    runs = [threading.Thread(target=evaluate, args=(solve, server, tmp_path / n)) for n in "ab"]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    assert len(urls) == 2
    assert [len(Stored(tmp_path / name / "run").triplets) for name in "ab"] == [1, 1]


class Collect:
    """An algorithm that only asks for rollouts."""

    needs = "tokens"
    after_step = staticmethod(lambda step: None)

    def __init__(self, options):
        pass

    def check(self, train_tasks, val_tasks):
        pass

    async def train(self, run):
        for step in range(1, run.steps + 1):
            await run.collect(step, run.train_tasks, 2, 1.0)
            await run.report(step, {"done": 1})
            self.after_step(step)


def use_algorithm(monkeypatch):
    from agl._contracts.registry import registry

    monkeypatch.setitem(registry().targets["algorithm"], "collect", f"{__name__}:Collect")


@pytest.mark.slow
def test_memory_stays_flat_from_step_to_step(server, tmp_path, monkeypatch):
    used = {}

    def measure(step):
        server.bodies.clear()
        server.keys.clear()
        if step in (8, 9, 10, 23, 24, 25):
            gc.collect()
            used[step] = tracemalloc.get_traced_memory()[0]

    use_algorithm(monkeypatch)
    monkeypatch.setattr(Collect, "after_step", staticmethod(measure))
    trainer = agl.Trainer(
        model="m", endpoint=server.url, algorithm="collect", steps=25, run=tmp_path, adapters=[]
    )
    tracemalloc.start()
    try:
        trainer.fit(lambda task, llm: len(ask(llm, json.dumps(task))), [{"text": "x" * 2000}] * 10)
    finally:
        tracemalloc.stop()
    rollouts = 15 * 20
    assert (min(used[s] for s in (23, 24, 25)) - max(used[s] for s in (8, 9, 10))) / rollouts < 300
