"""A failure that the policy may have caused counts. One that it cannot have caused is retried."""

import asyncio
import collections
import itertools
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import httpx
import openai
import pytest
import requests
from harness import BANDIT, ModelServer, ask, evaluate, fit_bandit, vllm_reply

import agl
from agl._runner.transient import is_transient

TASKS = [{"n": n} for n in range(30)]


def test_replies_that_crash_the_agent_are_not_sampled_again(server, tmp_path):
    calls = collections.Counter()

    def model(body):
        calls[text := body["messages"][0]["content"]] += 1
        return vllm_reply(body, "seven" if (calls[text] + int(text)) % 3 else "7")

    server.script = model
    stored = evaluate(lambda task, llm: int(ask(llm, str(task["n"]))) / 7, server, tmp_path, TASKS)
    assert (stored.result.mean_reward, stored.result.failed) == (pytest.approx(1 / 3), 20)
    assert set(map(len, stored.attempts)) == {1}
    assert {each.earnings.fault for each in stored.rollouts} == {None, "policy"}


def test_an_agent_that_hangs_after_a_reply_fails_once(server, tmp_path):
    async def solve(task, llm):
        await asyncio.to_thread(ask, llm, "hi")
        await asyncio.sleep(60 * task["n"])
        return -2.0

    stored = evaluate(solve, server, tmp_path, TASKS[:2], timeout=1)
    assert (stored.result.mean_reward, stored.result.failures) == (-2, {"timeout": 1})
    assert list(map(len, stored.attempts)) == [1, 1]


def test_a_failure_before_the_first_reply_is_retried_and_then_left_out(server, tmp_path):
    stored = evaluate(lambda task, llm: 1 / task["n"], server, tmp_path, TASKS[:2])
    assert (stored.result.mean_reward, stored.result.scored, stored.result.failed) == (1, 1, 1)
    assert ["ZeroDivisionError" in attempt.error for attempt in stored.attempts[0]] == [True] * 3
    failed = stored.rollouts[0]
    assert (failed.reward, failed.dropped, failed.earnings.fault) == (None, "agent_error", "world")


def test_a_tool_that_gives_503_on_one_call_in_five_changes_no_score():
    def scores(name, every):
        counter = itertools.count(1)
        tool.script = lambda body: (503, {}) if next(counter) % every == 0 else {}

        def solve(task, llm):
            letter = ask(llm, f"Task {task['n']}")
            urllib.request.urlopen(tool.url, b"{}").close()
            return float(letter == "b")

        settings = {"engine": BANDIT, "val_temperature": 1}
        return agl.Trainer(model=name, adapters=[], **settings).evaluate(solve, TASKS)

    with ModelServer() as tool:
        healthy, flaky = scores("healthy", 10**9), scores("flaky", 5)
        assert len(tool.bodies) > 2 * len(TASKS) + 5
    assert 0 < healthy.mean_reward == flaky.mean_reward < 1
    assert (flaky.failed, flaky.success_rate) == (0, healthy.success_rate)


@pytest.mark.parametrize("as_command", [False, True])
def test_an_engine_ten_times_slower_changes_no_score(server, tmp_path, as_command):
    def slow(body):
        time.sleep(3)
        return vllm_reply(body)

    server.script = slow
    if as_command:
        (tmp_path / "reward.py").write_text("def score(task, output):\n    return 1.0\n")
        body = '{"messages": [{"role": "user", "content": "hi"}]}'
        call = f"curl -sf -H \"Authorization: Bearer $OPENAI_API_KEY\" -d '{body}'"
        how = {"command": f"{call} $OPENAI_BASE_URL/chat/completions --noproxy '*'"}
        how |= {"reward": f"{tmp_path}/reward.py:score"}
    agent = None if as_command else lambda task, llm: float(bool(ask(llm, "hi")))
    stored = evaluate(agent, server, tmp_path, timeout=1.5, **(how if as_command else {}))
    assert (stored.result.mean_reward, len(stored.attempts[0])) == (1, 1)


def test_a_server_that_never_answers_fails_the_call_and_not_the_policy(server, tmp_path):
    server.script = lambda body: time.sleep(2)
    limits = {"endpoint_timeout": 0.2, "endpoint_retries": 0, "attempts": 1}
    stored = evaluate(lambda task, llm: len(ask(llm, "hi")), server, tmp_path, **limits)
    assert (stored.result.failures, stored.result.mean_reward) == ({"engine_error": 1}, None)


@pytest.mark.parametrize(
    ("ending", "tries"),
    [
        ("raise SystemExit(75)", 2),
        ("raise ConnectionResetError(104, 'reset')", 2),
        ("try:\n raise urllib.error.HTTPError('u', 503, 'Busy', {}, None)\nfinally:\n [][0]", 2),
        ("print('ConnectionError: no', file=sys.stderr); int('HTTP Error 503')", 1),
    ],
)
def test_a_command_says_by_its_exit_code_or_its_traceback_whose_fault_it_was(
    server, tmp_path, ending, tries
):
    (tmp_path / "program.py").write_text(
        "import os, sys, urllib.error, urllib.request as r\n"
        'body = b\'{"messages": [{"role": "user", "content": "hi"}]}\'\n'
        "key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
        "r.urlopen(r.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, key))\n"
        + ending
    )
    how = {"command": f"{sys.executable} {tmp_path}/program.py", "reward": lambda task, output: 1}
    assert len(evaluate(None, server, tmp_path, attempts=2, **how).attempts[0]) == tries


def raised_by(call):
    with pytest.raises(BaseException) as caught:  # noqa: PT011
        call()
    return caught.value


def wrapped(call):
    try:
        call()
    except Exception as error:
        raise RuntimeError("the tool failed") from error


@pytest.mark.parametrize("status", [400, 404, 429, 500, 503])
def test_each_client_s_status_errors_are_known(server, status):
    server.script = lambda body: (status, {})
    client = openai.OpenAI(base_url=server.url, max_retries=0)
    for call in (
        lambda: urllib.request.urlopen(server.url, b"{}"),
        lambda: requests.post(server.url, json={}).raise_for_status(),
        lambda: httpx.post(server.url, json={}).raise_for_status(),
        lambda: client.chat.completions.create(model="m", messages=[]),
    ):
        error = raised_by(lambda call=call: wrapped(call))
        assert is_transient(ExceptionGroup("", [error])) == (status >= 429)


@pytest.mark.parametrize("listens", [False, True])
def test_each_client_s_network_errors_are_known(listens):
    async def within_a_limit():
        async with httpx.AsyncClient() as client:
            await asyncio.wait_for(client.get(url), 0.05)

    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for call in (
            lambda: urllib.request.urlopen(url, timeout=0.05),
            lambda: requests.get(url, timeout=0.05),
            lambda: httpx.get(url, timeout=0.05),
            lambda: socket.create_connection(silent.getsockname(), 0.05).recv(1),
            lambda: asyncio.run(within_a_limit()),
        ):
            assert is_transient(raised_by(call))


def test_a_time_out_of_the_model_s_own_code_is_the_policy_s():
    for call in (
        lambda: asyncio.run(asyncio.wait_for(asyncio.sleep(9), 0.01)),
        lambda: subprocess.run(["sleep", "9"], timeout=0.01),
        lambda: sys.exit(503),
    ):
        assert not is_transient(raised_by(call))
    assert not is_transient(BrokenPipeError()) and is_transient(agl.Retry())


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "apo"])
def test_a_bug_that_fails_every_rollout_stops_the_run_with_its_traceback(tmp_path, algorithm):
    def solve(task, llm, prompt=agl.PromptTemplate("Pick.")):  # noqa: B008
        return ask(llm, prompt.format()).lenght

    with pytest.raises(agl.AGLError, match=r"(?s)Traceback.*\.lenght.*AttributeError"):
        fit_bandit(solve, tmp_path, TASKS, TASKS[:2], steps=50, algorithm=algorithm)
    assert "step 3/" not in (tmp_path / "run/run.log").read_text()


def test_a_rule_that_a_reply_crashes_counts_against_that_rollout_alone(tmp_path):
    rule = "def f(task, messages):\n    return {'a': 0, 'b': 1, 'c': 0}[messages[-1]['content']]"
    (tmp_path / "rule.py").write_text(rule)
    parts = [{"use": f"{tmp_path}/rule.py:f"}]
    stored = fit_bandit(lambda task, llm: len(ask(llm, "?")), tmp_path, steps=1, rewards=parts)
    advantages = collections.defaultdict(list)
    for each in (t for t in stored.trajectories if t.rollout.group == 0):
        advantages[each.rollout.reason] += each.rollout.notes["advantages"].values()
    assert max(advantages["reward_failed"]) < min(advantages[None])


def test_ppo_learns_from_a_failure_in_a_group_of_one(tmp_path):
    def solve(task, llm):
        return {"a": -1.0, "b": -1.0}[ask(llm, "Pick.")]

    settings = {"algorithm": "ppo", "group_size": 1, "tasks_per_step": 16}
    rollouts = fit_bandit(solve, tmp_path, TASKS, steps=1, **settings).rollouts
    signs = {(r.reason, a > 0) for r in rollouts for a in r.notes["advantages"].values()}
    assert signs == {(None, True), ("agent_error", False)}
