"""The rules for an environment. Its kit gives a `name`, and the `solution` of a task."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import psutil

import agl
from agl.plugin import ChatRequest, Message, ScriptedEngine, Trajectory, open_run
from agl_conformance._rules import NotApplicable, Subject, Suite, expect, expect_equal

suite = Suite()

_PRINT_TASKS = """
import importlib, json, sys
module, name, arguments = json.loads(sys.argv[1])
made = getattr(importlib.import_module(module), name)(*arguments)
tasks = [made.tasks("train"), made.tasks("val")]
print("\\n" + json.dumps(tasks))
"""


def _arguments(subject: Subject) -> tuple[str, dict[str, Any]]:
    kit: Any = subject.kit
    return kit.name, dict(getattr(kit, "args", {}))


def _own_tasks(subject: Subject) -> list[list[dict[str, Any]]]:
    environment = subject.plugin(*_arguments(subject))
    if not any(tasks := [environment.tasks("train"), environment.tasks("val")]):
        raise NotApplicable("the user brings the tasks")
    return tasks


class Player(ScriptedEngine):
    """Gives these replies in turn. A pair is a tool's name and its arguments."""

    replies: Any = ()

    async def reply(self, request: ChatRequest, draws: random.Random) -> Message:
        turn = sum(message["role"] == "assistant" for message in request.messages)
        if isinstance(reply := self.replies[min(turn, len(self.replies) - 1)], str):
            return {"role": "assistant", "content": reply}
        function = {"name": reply[0], "arguments": json.dumps(reply[1])}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}


async def _play(subject: Subject, *rounds: tuple[Callable[[Any], Any], int]) -> list[Trajectory]:
    """Plays one task. Each round is a function from it to the replies, and a group's size."""
    kit: Any = subject.kit
    environment = subject.plugin(*_arguments(subject))
    task = (environment.tasks("train") or kit.tasks)[0]
    agent, played = environment.agent(getattr(kit, "reward", None)), []
    settings = {"engine": f"{__name__}:Player", "adapters": [], "attempts": 1, "timeout": 120}
    async with open_run(agent, [task], **settings) as run:
        engine: Any = run.engine
        for step, (replies, size) in enumerate(rounds, 1):
            engine.replies = replies(task)
            played += (await run.collect(step, [task], size, 1.0))[0]
    for each in played:
        expect(each.rollout.reward is not None, f"a rollout failed: {each.rollout.error}")
    return played


@suite.rule(fix="Seed the generator, and do not let the order of a set choose anything.")
def same_tasks(subject: Subject) -> None:
    """Its tasks are JSON, and the same in another process, so that a run can resume."""
    tasks, plugin = _own_tasks(subject), subject.plugin
    which = json.dumps([plugin.__module__, plugin.__name__, _arguments(subject)])
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _PRINT_TASKS, which]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    expect(not done.returncode, f"another process cannot list them: {done.stderr[-500:]}")
    expect(json.loads(done.stdout.splitlines()[-1]) == tasks, "another process gets other tasks")


@suite.rule(fix="Draw the two splits apart, and drop from training what validation has.")
def held_out(subject: Subject) -> None:
    """It has tasks for both splits, and no task is in both."""
    labels = ("id", "idx", "index", "seed", "split")
    train, val = (
        {json.dumps({k: v for k, v in t.items() if k not in labels}, sort_keys=True) for t in tasks}
        for tasks in _own_tasks(subject)
    )
    expect(train and val, "one split is empty")
    expect(not train & val, f"{len(train & val)} validation tasks are in training too")


@suite.rule(
    fix="Call the model at `llm.base_url` with `llm.api_key`, and return the reply's score."
)
async def rewards(subject: Subject) -> None:
    """Its calls can be trained on, and a solution earns more than a wrong reply."""
    kit: Any = subject.kit
    wrong, right = await _play(subject, (lambda task: ["I do not know."], 1), (kit.solution, 1))
    expect(wrong.triplets and right.triplets, "no call reached the model")
    low, high = (sum(t.reward or 0 for t in each.triplets[-1:]) for each in (wrong, right))
    expect(high > low, f"the solution earns {high:g}, and a wrong reply {low:g}")


@suite.rule(fix="Give each rollout its own state: a new process, session or object.")
async def isolation(subject: Subject) -> None:
    """Rollouts that act alike see and earn the same, at once or one after another."""
    kit: Any = subject.kit
    played = await _play(subject, (kit.solution, 2), (kit.solution, 1))
    first, *others = (
        (each.rollout.reward, [call.model_call["messages"] for call in each.calls])
        for each in played
    )
    for other in others:
        expect_equal(other, first, "two rollouts differ")


@suite.rule(fix="End what a rollout starts before it returns, as with a `with` block.")
async def clean_up(subject: Subject) -> None:
    """No process that it starts outlives the run."""
    kit: Any = subject.kit
    before = set(psutil.Process().children(recursive=True))
    await _play(subject, (kit.solution, 1))
    _, left = psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, 1)
    for process in left:
        process.kill()
    expect(not left, f"{len(left)} processes still run")


@suite.rule(fix="Read `env_args` with an EnvironmentArgs, and raise agl.UsageError in `agent`.")
def refusals(subject: Subject) -> None:
    """It refuses an unknown argument, and a reward that is missing or that it would ignore."""
    name, args = _arguments(subject)
    reward = None if hasattr(subject.kit, "reward") else lambda task, output: 1.0
    for what, attempt in {
        "an unknown argument": lambda: subject.plugin(name, args | {"no_such_argument": 1}),
        "a reward of no use" if reward else "no reward": lambda: subject.plugin(name, args).agent(
            reward
        ),
    }.items():
        try:
            attempt()
        except agl.UsageError:
            continue
        expect(False, f"it accepts {what}")
