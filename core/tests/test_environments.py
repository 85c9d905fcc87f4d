"""`--env` takes the agent's place in every command."""

import json

import pytest
from harness import BANDIT, Stored, run_agl, write_jsonl

PLUGIN = """
from agl.plugin import hookimpl
from broken.environment import Sound

class Letters(Sound):
    def __init__(self, name, args):
        self.word, self.size = name, args.get("size", 0)

    def tasks(self, split):
        return [{"word": self.word, "text": f"{split} {n}"} for n in range(self.size)]

@hookimpl
def agl_environments():
    return {"letters": "letters:Letters"}
"""
FLAGS = ["--model", "bandit of letters", "--set", f"engine={BANDIT}", "--set", "adapters=[]"]
FLAGS += ["--set", "executor=inline"]


@pytest.fixture
def agl(install, tmp_path):
    install("letters", "letters = letters", PLUGIN)
    return lambda *arguments: run_agl(*arguments, cwd=tmp_path)


def test_a_run_takes_its_tasks_from_the_environment_and_remembers_it(agl, tmp_path):
    flags = ["--env", "letters:b", "--set", "env_args.size=2", "--set", "tasks_per_step=1"]
    done = agl("train", *flags, *FLAGS, "--run", "run", "--steps", 1)
    assert "agl eval --env letters:b" in done.stdout and "--data" not in done.stdout, done.stderr
    for step, again in enumerate(([], ["--env", "letters:b"]), 2):
        done = agl("train", *again, "--run", "run", "--steps", step, "--json")
        assert json.loads(done.stdout)["step"] == step, done.stderr
    seen = {(each.mode, each.task["text"].split()[0]) for each in Stored(tmp_path / "run").rollouts}
    assert seen == {("train", "train"), ("val", "val")}
    assert (
        "other training data" in agl("train", *flags, "--env", "letters:c", "--run", "run").stderr
    )


def test_given_tasks_take_the_place_of_its_own(agl, tmp_path):
    write_jsonl(tmp_path / "mine.jsonl", [{"word": "a"}])
    flags = ["--env", "letters:b", "--set", "env_args.size=3", "--json", *FLAGS]
    assert json.loads(agl("eval", *flags).stdout)["tasks"] == 3
    assert json.loads(agl("eval", *flags, "--data", "mine.jsonl").stdout)["tasks"] == 1
    assert json.loads(agl("train", *flags, "--dry-run").stdout)["dry_run"]["calls"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--env", "leters:b"], "did you mean 'letters'"),
        (["eval", "--env", "letters"], "write it as letters:NAME"),
        (["eval", "--env", "letters:b"], "no tasks of its own: pass --data"),
        (["train", "--env", "letters:b"], "no tasks of its own: pass --train"),
        (["eval", "a.py:f", "--env", "letters:b"], "give one agent"),
        (["eval", "a.py:f"], "--data is required"),
    ],
)
def test_a_mistake_is_named(arguments, message, agl):
    done = agl(*arguments, *FLAGS)
    assert done.returncode == 2 and message in done.stderr
