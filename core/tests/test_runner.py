import asyncio
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from harness import ModelServer, agent_file, ask, evaluate, has_ended, text_of, wait_until
from opentelemetry import trace

import agl
from agl._storage.sqlite.store import SQLiteStore


def test_sync_and_async_agents_run_side_by_side(server, tmp_path):
    threads, tasks = threading.Barrier(8, timeout=60), asyncio.Barrier(8)

    def sync(task):
        threads.wait()
        return task["n"]

    async def asynchronous(task):
        await tasks.wait()
        return task["n"]

    for agent in (sync, asynchronous):
        stored = evaluate(agent, server, tmp_path / agent.__name__, [{"n": n} for n in range(8)])
        assert [rollout.reward for rollout in stored.rollouts] == list(range(8))


@pytest.mark.parametrize(
    "error", [SystemExit(3), TimeoutError("its own"), asyncio.CancelledError()]
)
def test_any_exception_of_an_async_agent_fails_its_attempt_alone(server, tmp_path, error):
    async def solve(task):
        if task:
            raise error
        await asyncio.sleep(0.3)
        return 1

    stored = evaluate(solve, server, tmp_path, [{"bad": 1}, {}])
    assert [(r.reason, r.reward) for r in stored.rollouts] == [("agent_error", None), (None, 1)]


def test_only_the_last_attempts_calls_and_rewards_count(server, tmp_path):
    tries = iter(("first", "second"))

    def solve(task, llm):
        ask(llm, word := next(tries))
        agl.emit_reward(0.25)
        if word == "first":
            raise agl.Retry
        return 1

    stored = evaluate(solve, server, tmp_path)
    assert [(text_of(t), t.reward) for t in stored.triplets] == [("re: second", 1.25)]


@pytest.mark.parametrize(
    "hang",
    ["def solve(task):\n while task: pass", "async def solve(task):\n while task: time.sleep(9)"],
)
def test_an_agent_that_hangs_times_out_and_its_runner_is_replaced(server, tmp_path, hang):
    agent = agent_file(tmp_path, f"{hang}\n return 1")
    settings = {"timeout": 0.3, "concurrency": 1, "attempts": 2, "adapters": []}
    stored = evaluate(agent, server, tmp_path, [{"hang": 1}] * 2, **settings)
    assert [[a.reason for a in attempts] for attempts in stored.attempts] == [["timeout"] * 2] * 2
    assert len({attempt.runner for attempts in stored.attempts for attempt in attempts}) > 1
    assert stored.result.mean_reward is None


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "reward_missing"),
        (float("nan"), "reward_not_finite"),
        (float("-inf"), "reward_not_finite"),
        ("1.0", "reward_not_a_number"),
        ([1], "reward_not_a_number"),
    ],
)
def test_a_bad_reward_leaves_the_rollout_out_with_its_reason(server, tmp_path, value, reason):
    stored = evaluate(
        lambda task: value if task else numpy.bool_(True), server, tmp_path, [{"a": 1}, {}]
    )
    assert [(r.reward, r.dropped) for r in stored.rollouts] == [(None, reason), (1.0, None)]
    assert len(stored.attempts[0]) == 1


def test_a_bad_step_reward_does_too(server, tmp_path):
    stored = evaluate(lambda task: agl.emit_reward(float("nan")) or 1.0, server, tmp_path)
    assert stored.result.failures == {"reward_not_finite": 1}


def test_a_frozen_runners_rollout_runs_again(server, tmp_path):
    source = f"""
def solve(task):
    if not Path(task["mark"]).exists():
        Path(task["mark"]).touch()
        os.kill(os.getpid(), {int(signal.SIGSTOP)})
        time.sleep(60)
    return 1
"""
    tasks = [{"mark": str(tmp_path / "mark")}]
    stored = evaluate(agent_file(tmp_path, source), server, tmp_path, tasks, lease=2, adapters=[])
    assert [attempt.status for attempt in stored.attempts[0]] == ["expired", "succeeded"]


def test_a_slow_rollout_keeps_its_lease_even_if_it_blocks_its_loop(server, tmp_path):
    async def solve(task):
        time.sleep(4)
        return 1

    stored = evaluate(solve, server, tmp_path, lease=2)
    assert [attempt.status for attempt in stored.attempts[0]] == ["succeeded"]


def test_runners_are_spawned_and_inherit_no_state(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "only_in_the_parent", True, raising=False)
    source = (
        "import sys\ndef solve(task):\n time.sleep(1)\n return hasattr(sys, 'only_in_the_parent')"
    )
    settings = {"runners": 2, "concurrency": 1, "adapters": []}
    stored = evaluate(agent_file(tmp_path, source), server, tmp_path, [{}] * 4, **settings)
    assert (stored.result.succeeded, stored.result.mean_reward) == (4, 0)
    assert len({attempts[0].runner for attempts in stored.attempts}) == 2


def test_spans_from_threads_and_tasks_belong_to_their_own_attempt(server, tmp_path):
    shared_pool = ThreadPoolExecutor(2)

    @agl.span("tool")
    def tool(n):
        random.seed(0)  # must not make span ids repeat
        agl.emit_object(n)

    @agl.span("tool")
    async def async_tool(n):
        await asyncio.sleep(0.01)
        agl.emit_object(n)

    async def solve(task):
        thread = threading.Thread(target=tool, args=[task["n"]])
        thread.start()
        pooled = asyncio.wrap_future(shared_pool.submit(tool, task["n"]))
        await asyncio.gather(pooled, async_tool(task["n"]), async_tool(task["n"]))
        await asyncio.to_thread(thread.join)
        return 1

    stored = evaluate(solve, server, tmp_path, [{"n": n} for n in range(20)])
    for rollout, spans in zip(stored.rollouts, stored.spans, strict=True):
        objects = [span for span in spans if span.kind == "object"]
        assert [span.attributes["object"] for span in objects] == [rollout.task["n"]] * 4
        assert {span.parent_id for span in objects} == {s.id for s in spans if s.name == "tool"}


def test_a_hundred_rollouts_on_a_slow_store_lose_no_span(server, tmp_path, monkeypatch):
    add_spans, batches = SQLiteStore.add_spans, []

    async def slowly(self, attempt_id, spans):
        batches.append(len(spans))
        await asyncio.sleep(0.2)
        await add_spans(self, attempt_id, spans)

    monkeypatch.setattr(SQLiteStore, "add_spans", slowly)
    monkeypatch.setattr("agl._tracing.spans._MAX_BUFFERED", 10)

    def solve(task, llm):
        for n in range(35):
            agl.emit_message(str(n))
        return len(ask(llm, "hi"))

    stored = evaluate(solve, server, tmp_path, [{}] * 100, concurrency=100)
    assert len(stored.triplets) == 100
    for spans in stored.spans:
        messages = [span.attributes["message"] for span in spans if span.kind == "message"]
        assert messages == [str(n) for n in range(35)]
    assert max(batches) == 10  # producers waited


def test_the_trace_holds_what_was_emitted_and_never_the_key(server, tmp_path):
    keys = []

    def solve(task, llm):
        keys.append(llm.api_key)
        agl.emit_message(f"key {llm.api_key}")
        agl.emit_object({"set": {1}})
        agl.emit_exception(ValueError("handled"))
        with agl.span("ours"), trace.get_tracer("theirs").start_as_current_span("plain otel"):
            agl.emit_reward(1, name="style", feedback="terse")
        raise RuntimeError(llm.api_key)

    spans = {s.name: s for s in evaluate(solve, server, tmp_path, attempts=1).spans[0]}
    assert spans["message"].attributes == {"message": "key [key]"}
    assert spans["object"].attributes == {"object": {"set": "{1}"}}
    assert spans["exception"].error == "ValueError: handled"
    assert spans["style"].attributes["feedback"] == "terse"
    assert spans["plain otel"].parent_id == spans["ours"].id
    assert not any(keys[0].encode() in path.read_bytes() for path in (tmp_path / "run").iterdir())


def test_rewards_flow_when_opentelemetry_is_switched_off(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    agent = agent_file(tmp_path, "def solve(task): agl.emit_reward(2)")
    stored = evaluate(agent, server, tmp_path, adapters=[])
    assert stored.result.mean_reward == 2
    assert [span.kind for span in stored.spans[0]] == ["reward", "rollout"]


def test_outside_a_rollout_an_agent_is_a_plain_function():
    @agl.rollout
    @agl.span("outer")
    def solve(task, prompt=agl.PromptTemplate("Answer: {question}")):  # noqa: B008
        with agl.agent("write"):
            agl.emit_reward(1.0)
            agl.emit_message("unheard")
            return prompt.format(**task)

    assert solve({"question": "{why}"}) == "Answer: {why}"


def test_a_command_gets_its_task_as_data_and_its_calls_are_recorded(server, tmp_path):
    (tmp_path / "program.py").write_text(
        "import json, sys, openai\n"
        "messages = [{'role': 'user', 'content': json.load(sys.stdin)['q']}]\n"
        "reply = openai.OpenAI().chat.completions.create(model='any', messages=messages)\n"
        "print(reply.choices[0].message.content)\n"
    )
    text = f"'; touch {tmp_path}/ran; $(touch {tmp_path}/ran)"
    stored = evaluate(
        None,
        server,
        tmp_path,
        [{"q": text}],
        command=f"{sys.executable} {tmp_path}/program.py",
        reward=lambda task, output: output == f"re: {task['q']}\n",
    )
    assert [(text_of(t), t.reward) for t in stored.triplets] == [(f"re: {text}", 1.0)]
    assert not (tmp_path / "ran").exists()


def test_a_failing_command_reports_its_error_output(server, tmp_path):
    stored = evaluate(
        None, server, tmp_path, command="echo broken >&2; exit 7", reward=lambda t, o: 1
    )
    assert stored.rollouts[0].error.startswith("the command exited with 7: broken")


def test_a_command_that_times_out_is_killed_with_its_children(server, tmp_path):
    command = f"sleep 100 & echo $! > {tmp_path}/child; wait"
    stored = evaluate(
        None, server, tmp_path, command=command, reward=lambda t, o: 1, timeout=1, attempts=1
    )
    assert stored.result.failures == {"timeout": 1}
    child = int((tmp_path / "child").read_text())
    wait_until(lambda: has_ended(child), 10)


async def test_the_trainer_works_inside_a_running_loop(server):
    trainer = agl.Trainer(model="scripted", endpoint=server.url)
    assert trainer.evaluate(lambda task: os.getpid(), [{}]).mean_reward == os.getpid()


def test_a_proxy_is_not_asked_for_the_gateway(server, tmp_path, monkeypatch):
    (tmp_path / "proxied.py").write_text(
        "import openai\n"
        "client = openai.OpenAI()\n"
        "def solve(task):\n"
        "    return len(client.responses.create(model='m', input='hi').output_text)\n"
    )
    with ModelServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        stored = evaluate(f"{tmp_path / 'proxied.py'}:solve", server, tmp_path, adapters=[])
    assert (len(stored.triplets), proxy.bodies) == (1, [])


def test_an_agent_may_print_any_text_in_any_locale(server, tmp_path, monkeypatch):
    (tmp_path / "chatty.py").write_text("def solve(task):\n    print(task['q'])\n    return 1\n")
    for name, value in {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    stored = evaluate(
        f"{tmp_path / 'chatty.py'}:solve", server, tmp_path, [{"q": "é"}], adapters=[]
    )
    assert stored.result.succeeded == 1
    assert "é".encode() in (tmp_path / "run/runner.log").read_bytes()
