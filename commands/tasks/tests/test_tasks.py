"""`agl tasks`, with a scripted server as the writer and as the agent's model."""

import collections
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from harness import AGL, ROOT, ModelServer, agent_file, run_agl, vllm_reply, wait_until, write_jsonl
from test_docs import blocks, commands, name_of

from agl_command_tasks._brief import Brief
from agl_command_tasks._copies import Seen


def row(question, answer="4"):
    return {"question": question, "answer": answer}


def script(rows):
    """Writes these rows. As the agent's model it solves "easy" tasks, and every other "try"."""
    rows, tries, lock = iter(rows), collections.Counter(), threading.Lock()

    def reply(body):
        text = body["messages"][-1]["content"]
        with lock:
            if "working" in str(body.get("response_format")):
                return vllm_reply(body, '{"working": "", "answer": 4}')
            if "response_format" in body:
                written = json.dumps({"tasks": list(itertools.islice(rows, 4))})
                return vllm_reply(body, f"```json\n{written}\n```")
            tries[text] += 1
            return vllm_reply(body, "4" * ("easy" in text or ("try" in text and tries[text] % 2)))

    return reply


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def folder(tmp_path):
    agent_file(
        tmp_path, "def solve(task, llm): return ask(llm, task['question']) == task['answer']"
    )
    write_jsonl(tmp_path / "train.jsonl", [{"id": 1, "score": 0.5} | row("try the example")])
    write_jsonl(tmp_path / "val.jsonl", [{"question": "try what is held out for later"}])
    return tmp_path


def test_only_new_tasks_that_are_sometimes_failed_are_kept(server, folder):
    rows = [row("try 1", 4), row("easy 2"), row("hard 3"), {"question": "try 4"}]
    rows += map(row, ["Try the example!", "try what is held out for now", "try 5.", "TRY 5"])
    with ModelServer() as writer:
        server.script = writer.script = script(
            [*rows, row("try 6"), row("try 7"), row("try 8", "5")]
        )
        flags = ["--examples", "train.jsonl", "--avoid", "val.jsonl", "--out", "new.jsonl"]
        flags += ["--model", "small", "--endpoint", server.url, "--set", "adapters=[]"]
        flags += ["--writer-model", "large", "--writer-endpoint", writer.url, "--count", "3"]
        done = run_agl("tasks", "agent.py:solve", *flags, cwd=folder)
    assert done.returncode == 0, done.stderr
    tasks = read(folder / "new.jsonl")
    assert len({task.pop("id") for task in tasks}) == 3
    assert sorted(tasks, key=str) == [row("try 1"), row("try 5."), row("try 6")]
    for line in (
        "3: a near copy",
        "1: the agent always",
        "1: the agent never",
        "1: the writer gave no",
    ):
        assert line in done.stdout
    assert "1: the writer gave another answer" in done.stdout
    assert '{"question": "try 8"}' in str(writer.bodies)
    assert {(body["model"], body["temperature"]) for body in server.bodies} == {("small", 1)}
    assert len({body["seed"] for body in server.bodies[:12]}) == 12
    assert {body["model"] for body in writer.bodies} == {"large"}
    assert all("try the example" in str(b) and "held out" not in str(b) for b in writer.bodies)


def test_with_a_judge_only_tasks_on_which_it_prefers_a_try_are_kept(server, folder):
    write = script(map(row, ["better 1", "same 2", "as good 3", "fails 4"]))
    replies = {"better 1": iter(["good", "bad"]), "as good 3": iter(["fine", "okay"])}

    def reply(body):
        text = body["messages"][-1]["content"]
        if body["model"] == "judge":  # with no good answer, it goes by the order
            return vllm_reply(body, "AB"['Answer B: "good"' in text])
        if "response_format" in body:
            return write(body)
        return vllm_reply(body, next(replies.get(text, iter(["always"]))))

    agent_file(folder, "def solve(task, llm): ask(llm, q := task['question']); assert 'f' not in q")
    server.script = reply
    flags = ["--about", "x", "--model", "m", "--endpoint", server.url, "--set", "adapters=[]"]
    flags += ["--judge", "It is good.", "--judge-model", "judge", "--tries", "2", "--count", "1"]
    done = run_agl("tasks", "agent.py:solve", *flags, "--out", "new.jsonl", cwd=folder)
    assert read(folder / "new.jsonl") == [row("better 1")], done.stderr
    assert "2: the judge preferred none" in done.stdout and "1: the agent never" in done.stdout
    tries = [body for body in server.bodies if body["messages"][-1]["content"] == "same 2"]
    assert [body["temperature"] for body in tries] == [1, 1] and len(
        {b["seed"] for b in tries}
    ) == 2


@pytest.mark.parametrize(
    ("first", "second", "is_new"),
    [
        (row("Please say where my parcel is"), row("Say where my parcel is, please"), False),
        (row("Please say where my parcel is"), row("Now say where my parcel is"), False),
        (row("请告诉我我的包裹现在在哪里"), row("请告诉我我的包裹在哪里"), False),
        (row("What is 2 + 2?"), row("what is 2+2", "5"), False),
        (row("Say now what you get for 2 + 2"), row("Say now what you get for 2 * 2"), True),
        (row("Say now what you get for 1 + 3"), row("Say now what you get for 1 + 2"), True),
        (row("What is the capital of Peru?", "Lima"), row("What is the capital of Mali?"), True),
    ],
)
def test_a_near_copy(first, second, is_new):
    seen = Seen("question")
    assert seen.add(first) and seen.add(second) == is_new


def test_new_tasks_have_the_columns_and_types_of_the_examples():
    rows = [{"prompt": "Sort.", "items": [n, 1], "want": {"top": n}, "note": None} for n in (2, 3)]
    brief = Brief(None, rows, [])
    assert list(brief.columns) == ["prompt", "items", "want"] and brief.main_column != "prompt"
    good = {"prompt": "Sort.", "items": [5], "want": {"top": 5}}
    reply = json.dumps(
        {"tasks": [good | {"extra": 1}, good | {"items": "5"}, good | {"prompt": ""}]}
    )
    assert brief.tasks_in(reply) == [good, None, None]
    assert not any(brief.tasks_in(reply[:-9]))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--model m --out new.jsonl", "say what to write"),
        ("--about x --out new.jsonl", "--model is required"),
        ("--about x --model m --judge good --out new.jsonl", "give AGENT"),
        ("--about x --model m --out train.jsonl", "does not exist yet"),
        ("--about x --model m --out train.jsonl/new.jsonl", "cannot be written"),
        ("--examples no.csv --model m --out new.jsonl", "no.csv: no such file"),
        ("absent.py:solve --about x --model m --out new.jsonl", "absent.py"),
        ("agent.py:solve --about x --model m --out new.jsonl --set runers=1", "runners"),
    ],
)
def test_a_mistake_is_refused_before_the_writer_is_paid(flags, error, server, folder):
    server.script = script(row(f"try {n}") for n in itertools.count())
    done = run_agl("tasks", *flags.split(), "--endpoint", server.url, "--count", "1", cwd=folder)
    assert done.returncode == 2 and error in done.stderr
    assert not server.bodies and not (folder / "new.jsonl").exists()


def test_a_writer_that_gives_no_tasks_is_an_error(server, folder):
    flags = ["--about", "x", "--model", "m", "--endpoint", server.url, "--count", "1"]
    server.script = lambda body: vllm_reply(body, "I would rather not.")
    done = run_agl("tasks", *flags, "--out", "new.jsonl", cwd=folder)
    assert done.returncode == 1 and "16: the writer gave no task" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_while_a_model_is_silent(number, server, folder):
    ended = threading.Event()
    server.script = lambda body: ended.wait(60) and vllm_reply(body)
    flags = ["--about", "x", "--model", "m", "--endpoint", server.url, "--out", "new.jsonl"]
    with subprocess.Popen([*AGL, "tasks", *flags], cwd=folder, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: server.bodies)
            process.send_signal(number)
            time.sleep(0.01)
            process.terminate()
            printed = process.communicate(timeout=30)[1]
            assert b"interrupted, with 0 tasks" in printed and b"Traceback" not in printed
        finally:
            ended.set()
            process.kill()


@pytest.mark.slow
def test_the_page(server, folder, monkeypatch):
    page = ROOT / "docs/tasks.md"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for code in (*blocks(ROOT / "docs/mcp.md", "python"), *blocks(page, "python")):
        (folder / name_of(code)).write_text(code)
    server.script = script(row(f"try {n}") for n in itertools.count())
    for _, *arguments in (each for each in commands(page.read_text()) if "--judge" not in each):
        done = run_agl(*arguments, "--endpoint", server.url, "--set", "adapters=[]", cwd=folder)
        assert done.stdout.startswith("Wrote 8 of 8"), done.stderr
    assert [set(task) for task in read(folder / "shop.jsonl")] == [{"question"}] * 8
    assert "Add an item to the shopping list." in str(server.bodies[-1])
    # With a reward, the server's own agent tries them.
    (folder / "reward.py").write_text("def score(task, episode): return len(episode.answer)")
    more = ["--reward", "reward.py:score", "--count", "1", "--tries", "2", "--out", "tried.jsonl"]
    done = run_agl(*arguments, *more, "--endpoint", server.url, "--set", "adapters=[]", cwd=folder)
    assert done.stdout.startswith("Wrote 1 of 1 tasks to tried.jsonl\n"), done.stderr
    assert server.bodies[-1]["tools"][0]["function"]["name"] == "add"
    # With a judge, it needs no reward.
    write = server.script
    server.script = lambda body: (
        vllm_reply(body, "AB"['B: "4"' in body["messages"][-1]["content"]])
        if body["model"] == "judge"
        else write(body)
    )
    more = ["--judge", "Good.", "--judge-model", "judge", *more[2:-1], "judged.jsonl"]
    done = run_agl(*arguments, *more, "--endpoint", server.url, "--set", "adapters=[]", cwd=folder)
    assert done.stdout.startswith("Wrote 1 of 1 tasks to judged.jsonl\n"), done.stderr
