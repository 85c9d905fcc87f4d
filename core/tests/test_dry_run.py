import json
import re
from pathlib import Path

import openai
import pytest
from harness import ask, say, write_jsonl
from pydantic import BaseModel

import agl
from agl._cli import main
from agl._cli.output import format_dry_run

AGENT = """
import agl, openai
def solve(task):
    for name in ("plan", "act"):
        with agl.agent(name):
            openai.OpenAI().responses.create(model="m", input=task["q"])
    return 1
def silent(task):
    return 1
def crashes(task):
    return task["answer"]
"""
TRAIN = ["--train", "tasks.jsonl", "--model", "no/such-model", "--run", "run", "--dry-run"]


@pytest.fixture
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rehearsed.py").write_text(AGENT)
    write_jsonl(Path("tasks.jsonl"), [{"q": str(n)} for n in range(100)])


@pytest.mark.usefixtures("_project")
def test_a_dry_run_needs_no_model_and_keeps_nothing(capsys):
    flags = ["--agent-match", "act", "--set", "adapters=", "--json"]
    assert main(["train", "rehearsed.py:solve", *TRAIN, *flags]) == 0
    rehearsal = json.loads(capsys.readouterr().out)["dry_run"]
    assert (rehearsal["calls"], rehearsal["selected"]) == ({"plan": 8, "act": 8}, ["act"])
    assert not Path("run").exists()


@pytest.mark.usefixtures("_project")
@pytest.mark.parametrize(
    ("function", "more", "code", "message"),
    [
        ("silent", [], 1, "no call reached the model"),
        ("crashes", [], 1, "KeyError: 'answer'"),
        ("solve", ["--agent-match", "judge"], 2, "names seen: act, plan"),
        ("solve", ["--set", "lora_rnak=4"], 2, "did you mean 'lora_rank'"),
        ("solve", ["--set", "adapters=crew"], 2, "unknown adapter 'crew'"),
        ("solve", ["--set", "python=nowhere/python"], 2, "no such program"),
    ],
)
def test_a_dry_run_finds_what_would_spoil_training(function, more, code, message, capsys):
    arguments = ["train", f"rehearsed.py:{function}", *TRAIN, "--set", "executor=inline", *more]
    assert main(arguments + ["--set", "executor=local"] * ("python" in str(more))) == code
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_dry_run_lists_the_agents_tools_and_calls_no_real_judge():
    def agent(task, llm):
        refund = {"name": "refund", "description": "Sends money\nback."}
        ask(llm, "Hi", tools=[{"type": "function", "function": refund}])

    trainer = agl.Trainer(
        model="none", dry_run=True, judge="Kind.", judge_model="no/such-judge", adapters=[]
    )
    text = format_dry_run(trainer.fit(agent, [{}]).dry_run)
    assert re.search(r"tool refund +Sends money back.", text) and "a test system first" in text


def test_the_scripted_model_fits_a_schema_and_calls_a_tool_only_when_forced():
    class Verdict(BaseModel):
        reasons: list[str]
        sure: bool

    def agent(task):
        ask = openai.OpenAI().chat.completions.parse
        tools = {
            "model": "m",
            "messages": say("?"),
            "tools": [openai.pydantic_function_tool(Verdict)],
        }
        assert not ask(**tools).choices[0].message.tool_calls
        (call,) = ask(**tools, tool_choice="required").choices[0].message.tool_calls
        parsed = (
            ask(model="m", messages=say("?"), response_format=Verdict).choices[0].message.parsed
        )
        return call.function.parsed_arguments.sure and parsed.sure

    rehearsal = agl.Trainer(model="none", dry_run=True).fit(agent, [{}]).dry_run
    assert (rehearsal.score.succeeded, rehearsal.score.mean_reward) == (2, 1)
