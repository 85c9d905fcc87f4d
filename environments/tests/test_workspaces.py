"""A `--command` in a workspace: what it gets, what the reward gets, and what neither can reach."""

import json
import sys
from pathlib import Path

import psutil
import pytest
from harness import ModelServer, evaluate, has_ended

import agl
from agl_environments import _memory

CLIENT = """
import json, os, sys, urllib.error, urllib.request
def status(url, body={"messages": [{"role": "user", "content": "Hi"}]}):
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(url, json.dumps(body).encode(), key)
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None
base = os.environ["OPENAI_BASE_URL"]
"""


@pytest.fixture
def run(server, tmp_path, program, monkeypatch):
    """Runs each task's prompt as a shell script, and returns what `look` saw for each."""
    program("bwrap")
    (own := tmp_path / "own").mkdir()
    monkeypatch.chdir(own)

    def run(*tasks, look=lambda output, workspace: output, command="sh", **settings):
        def reward(task, output, workspace):
            seen.append(look(output, workspace))
            return 1

        seen, settings = [], {"attempts": 1, "command": command, "reward": reward} | settings
        run.rollouts = evaluate(None, server, tmp_path, tasks, **settings).rollouts
        return seen

    return run


@pytest.mark.parametrize("kind", [None, "folder"])
def test_each_rollout_gets_a_copy_that_the_reward_sees_and_that_is_then_removed(run, kind):
    Path("repo/src").mkdir(parents=True)
    Path("repo/src/a.txt").write_text("one\n")
    Path("repo/src/a.txt").chmod(0o444)
    task = {"prompt": "cat ~/.rc/x >> src/a.txt; echo 3 > ~/y", "files": "repo"}
    task["home"] = {".rc/x": "twö\n", "another row's": None}

    def look(output, workspace):
        files = (workspace.folder / "src/a.txt", workspace.home / "y")
        return (
            [file.read_text() for file in files],
            workspace.run("cat src/a.txt"),
            workspace.folder,
        )

    seen = run(task, task | {"id": 2}, look=look, workspace=kind)
    assert len(seen) == 2 and Path("repo/src/a.txt").read_text() == "one\n"
    for texts, ran, folder in seen:
        assert texts == ["one\ntwö\n", "3\n"] and (ran.output, ran.exit_code) == (texts[0], 0)
        assert not folder.exists()


def test_the_command_sees_no_answer_secret_or_file_of_the_users(run, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret-1")
    (answers := Path("answers.txt").absolute()).write_text("secret-2")
    (shown := Path("shown.txt").absolute()).write_text("shown")
    script = f"env; cat {answers} {shown}; echo x > {shown}; echo x > {answers}; cat; true"
    task = {"prompt": script, "answer": "secret-3"}

    def look(output, workspace):
        return output + workspace.run("env; cat").output

    (printed,) = run(task, look=look, workspace_reads=["shown.txt"])
    assert "secret" not in printed and "shown" in printed and "HOME=/sandbox/home" in printed
    assert (answers.read_text(), shown.read_text()) == ("secret-2", "shown")


def test_the_reward_runs_tests_and_programs_that_the_agent_could_not_see(run, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (hidden := Path("hidden.py").absolute()).write_text("import psutil; print(open('a').read())")

    def look(output, workspace):
        return output, workspace.run(f"python {hidden}").output, workspace.run("yes").limit

    task = {"prompt": f"cat {hidden}; printf 7 > a"}
    assert run(task, look=look) == [("", "7\n", "output")]


def test_it_reaches_the_gateways_model_routes_and_nothing_else(run, monkeypatch):
    with ModelServer() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        urls = [f"base + '/{path}'" for path in ("chat/completions", "embeddings", "traces")]
        urls += ["base + '/v1beta/models/../../../traces%3F:generateContent'", repr(other.url)]
        task = {"prompt": f"{CLIENT}print([status(url) for url in ({', '.join(urls)})])"}
        assert run(task, command=sys.executable) == ["[200, 404, 404, 404, None]\n"]
    assert not other.bodies


def test_what_would_mislead_or_hang_the_reward_is_removed(run):
    (answers := Path("answers.txt").absolute()).write_text("42")
    script = f"""echo 1 > real; ln -s real near; ln -s $PWD/real full; mkfifo pipe; ln -s .. up
    mkdir shut; ln -s {answers} shut/out; chmod 100 shut; ln -s shut/out far"""

    def look(output, workspace):
        paths = (path for path in workspace.folder.rglob("*") if path.name != "shut")
        return {path.name: path.is_file() and path.read_text() for path in paths}

    assert run({"prompt": script}, look=look) == [dict.fromkeys(("real", "near", "full"), "1\n")]


def test_no_process_outlives_the_command(run):
    def look(output, workspace):
        found = psutil.process_iter(["cmdline"])
        return [p for p in found if p.info["cmdline"] == ["sleep", "31.4"] and not has_ended(p.pid)]

    assert run({"prompt": "setsid sleep 31.4 > /dev/null 2>&1 &\nsleep 0.1"}, look=look) == [[]]


def test_memory_bounds_each_workspace_and_how_many_run_at_once(run, monkeypatch):
    monkeypatch.setattr(_memory, "available", lambda: 2 * 2 * 64 * 2**20)
    timed = "import time; a = time.time(); time.sleep(0.4); print([a, time.time()])"
    tasks = [{"prompt": timed, "id": n} for n in range(4)]
    hog = {"prompt": "import time; held = b'x' * 2**27; time.sleep(20)"}
    times = [
        json.loads(t) for t in run(*tasks, hog, command=sys.executable, workspace_memory_mb=64)
    ]
    assert len(times) == 4 and max(sum(a <= at < b for a, b in times) for at, _ in times) <= 2
    (failed,) = [rollout for rollout in run.rollouts if rollout.reward is None]
    assert "over 64 MB (workspace_memory_mb)" in failed.error


def test_a_bad_task_fails_alone_and_names_its_cause(run):
    causes = {
        "needs a text as `prompt`": {"text": "true"},
        "which is no folder": {"prompt": "true", "files": "absent"},
        "must be a relative path": {"prompt": "true", "files": {"../x": ""}},
    }
    assert run(*causes.values(), {"Question": "echo fine"}) == ["fine\n"]
    for cause, task in causes.items():
        assert cause in next(rollout.error for rollout in run.rollouts if rollout.task == task)


def test_without_a_sandbox_the_run_does_not_start(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(agl.UsageError, match=r"install bubblewrap .* or set workspace=folder"):
        run({"prompt": "true"})


@pytest.mark.parametrize("tool", [("function", "Bash"), ("custom", "exec")])
def test_a_shell_tool_in_the_users_own_folder_stops_the_run_before_any_reply(run, server, tool):
    body = {"input": "Hi", "tools": [{"type": tool[0], "name": tool[1]}]}
    Path("agent.py").write_text(f"{CLIENT}status(base + '/responses', {body})")
    with pytest.raises(agl.AGLError, match=f"'{tool[1]}', which would run in your own folder"):
        run({}, command=f"{sys.executable} agent.py", reward=lambda task, output: 1)
    assert not server.bodies
