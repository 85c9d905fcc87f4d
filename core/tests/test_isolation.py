"""A task fails alone, and nothing outlives the run."""

import json
import multiprocessing
import signal
import subprocess
import time

import pytest
from harness import AGL, agent_file, ask, evaluate, has_ended, run_agl, wait_until, write_jsonl

import agl
from agl import UsageError
from agl._gateway.endpoint import EndpointEngine
from agl._storage.sqlite.store import SQLiteStore
from agl.plugin import RequestError

QUICK = {"adapters": [], "lease": 1, "attempts": 1}
CULPRIT = """
import asyncio, re, signal
{kind} solve(task, llm):
    ask(llm, "hi")
    if task["n"] == 2:
        {vice}
    {pause}sleep(0.5)
    return 1
"""


@pytest.mark.parametrize(
    ("vice", "reason", "words"),
    [
        ("os._exit(3)", "process_died", '{"n": 2} exited with code 3'),
        ("os.kill(os.getpid(), signal.SIGKILL)", "process_died", "was killed by SIGKILL"),
        ("re.match('(a+)+$', 'a' * 60 + 'b')", "timeout", '{"n": 2} froze its process'),
        ("time.sleep(600)", "timeout", "no result within 3 s"),
    ],
)
def test_one_task_that_brings_its_runner_down_fails_alone(server, tmp_path, vice, reason, words):
    forms = ("async def", "await asyncio.") if "sleep" in vice else ("def", "time.")
    agent = agent_file(tmp_path, CULPRIT.format(vice=vice, kind=forms[0], pause=forms[1]))
    stored = evaluate(agent, server, tmp_path, [{"n": n} for n in range(4)], timeout=3, **QUICK)
    assert [r.reason for r in stored.rollouts] == [None, None, reason, None]
    assert words in stored.rollouts[2].error
    assert [len(each.triplets) for each in stored.trajectories if each.rollout.reward] == [1] * 3


def test_a_runner_that_leaks_is_replaced_and_no_task_pays(server, tmp_path):
    source = """
import resource, psutil
limit, kept = psutil.Process().memory_info().vms + 2**33, []
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))  # a child sets its own
def solve(task):
    kept.append(bytes(2**31))  # never touched, so it takes addresses and no memory
    return 1
"""
    stored = evaluate(
        agent_file(tmp_path, source), server, tmp_path, [{}] * 6, concurrency=2, **QUICK
    )
    assert stored.result.succeeded == 6
    assert "runner_unfit" in {each.reason for attempts in stored.attempts for each in attempts}


@pytest.mark.parametrize(("concurrency", "tries"), [(1, 1), (64, 2)])
def test_a_checker_that_swallows_the_error_of_sigalrm_scores_no_silent_0(
    server, tmp_path, concurrency, tries
):
    source = """
import signal
def solve(task):
    try:
        signal.signal(signal.SIGALRM, print)
    except ValueError:
        return 0
    return 1
"""
    stored = evaluate(
        agent_file(tmp_path, source), server, tmp_path, concurrency=concurrency, **QUICK
    )
    assert (stored.result.mean_reward, len(stored.attempts[0])) == (1, tries)
    assert ("concurrency=1" in (tmp_path / "run/run.log").read_text()) == (tries == 2)


def test_a_checker_that_can_never_have_sigalrm_stops_the_run(server, tmp_path):
    def solve(task):
        try:
            signal.signal(signal.SIGALRM, print)
        except ValueError:
            return 0
        return 1

    with pytest.raises(UsageError, match="SIGALRM needs the main thread"):
        evaluate(solve, server, tmp_path)


def test_a_span_that_the_store_refuses_fails_its_rollout_alone(server, tmp_path, monkeypatch):
    add_spans = SQLiteStore.add_spans

    async def choosy(self, attempt_id, spans):
        if any(span.attributes.get("message") == "huge" for span in spans):
            raise RequestError("it is too large", "span_too_large", 413)
        await add_spans(self, attempt_id, spans)

    monkeypatch.setattr(SQLiteStore, "add_spans", choosy)
    tasks = [{"says": "huge"}, {"says": "little"}]
    stored = evaluate(lambda task: agl.emit_message(task["says"]) or 1, server, tmp_path, tasks)
    assert [r.reason for r in stored.rollouts] == ["span_too_large", None]


def test_a_timed_out_agents_subprocess_ends_with_its_children(server, tmp_path):
    def solve(task):
        subprocess.run(f"sleep 100 & echo $! > {tmp_path}/child; wait", shell=True)

    assert evaluate(solve, server, tmp_path, timeout=1, attempts=1).result.failures == {
        "timeout": 1
    }
    wait_until(lambda: has_ended(int((tmp_path / "child").read_text())), 5)


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_evaluation_leaves_nothing_running(server, tmp_path, death):
    source = """
import re, subprocess
def solve(task):
    away = subprocess.Popen(["sleep", "100"], start_new_session=True)
    Path("new").write_text(f"{os.getpid()} {away.pid}")
    Path("new").rename("pids")
    re.match("(a+)+$", "a" * 60 + "b")
"""
    flags = ["--data", write_jsonl(tmp_path / "t.jsonl", [{}]), "--model=m", "--run=run"]
    command = [*AGL, "eval", agent_file(tmp_path, source), *flags, "--set=adapters="]

    def counts():
        return json.loads(run_agl("status", tmp_path / "run", "--json").stdout)["rollouts"]

    with subprocess.Popen([*command, "--endpoint", server.url], cwd=tmp_path) as trainer:
        try:
            wait_until((tmp_path / "pids").exists)
            assert counts()["running"] == 1
        finally:
            trainer.send_signal(death)
    assert trainer.returncode == -death
    wait_until(lambda: all(has_ended(int(p)) for p in (tmp_path / "pids").read_text().split()), 10)
    assert {name: count for name, count in counts().items() if count} == {"cancelled": 1}


def test_a_store_that_fails_in_clean_up_hides_no_error_and_the_engine_closes(
    server, tmp_path, monkeypatch
):
    closed, close = [], EndpointEngine.close

    async def fail(*_):
        monkeypatch.setattr(SQLiteStore, "rewind", fail)
        errors.append(UsageError(f"error {len(errors) + 1}"))  # a kind that is not retried
        raise errors[-1]

    errors = []
    monkeypatch.setattr(SQLiteStore, "enqueue", fail)
    monkeypatch.setattr(EndpointEngine, "close", lambda self: closed.append(self) or close(self))
    with pytest.raises(agl.AGLError, match="error 1"):
        evaluate(lambda task, llm: len(ask(llm, "hi")), server, tmp_path)
    assert (len(errors), len(closed)) == (2, 1)


def test_an_agent_that_prints_without_end_fills_neither_memory_nor_the_disk(server, tmp_path):
    source = """
def solve(task, output):
    for _ in range(40):
        print("x" * 2**20)
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000
"""
    command = "head -c 300000000 /dev/zero >&$(grep -o [12])"
    settings = {"command": command, "reward": agent_file(tmp_path, source), "attempts": 1}
    logs, answers = evaluate(None, server, tmp_path, [{"to": 2}, {"to": 1}], **settings).rollouts
    assert logs.reward < 200
    assert "printed over 32 MB" in answers.error
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("run/runner.log*")) < 20 * 2**20


def test_an_agent_in_the_trainers_process_can_terminate_a_worker_that_it_forked(server, tmp_path):
    def solve(task):
        (worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=[9])).start()
        time.sleep(0.5)
        worker.terminate()
        worker.join()
        return worker.exitcode

    assert evaluate(solve, server, tmp_path).result.mean_reward == -signal.SIGTERM
