"""The command line of `agl tasks`."""

import argparse
import asyncio
import contextlib
import functools
import json
import math
import random
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from agl import AGLError, UsageError
from agl.plugin import are_equal, load_tasks, parse_assignment, reaches, read_config
from agl_command_tasks._answers import confirmed
from agl_command_tasks._brief import PER_CALL, Brief, Json
from agl_command_tasks._copies import Seen
from agl_command_tasks._runs import ask_writer, is_mcp, probe, try_tasks

_ROUNDS = 4
_FLAGS = {
    "command": ("PROGRAM", "a program to try the tasks with, in place of AGENT"),
    "env": ("mcp:SERVER", "write tasks for this server's tools"),
    "reward": ("FILE:FUNCTION", "scores --command or --env"),
    "judge": ("RUBRIC", "in place of a reward: keep tasks on which a judge prefers some tries"),
    "judge_model": ("MODEL", "the model that judges"),
    "judge_endpoint": ("URL", "the server that has the judge"),
    "model": ("MODEL", "the agent's model"),
    "endpoint": ("URL", "an OpenAI-compatible server that has the model"),
    "seed": ("N", "another seed writes other tasks"),
}
# How to reach a model. The agent's other settings are nothing to the writer.
_REACHING = ("model", "endpoint", "engine", "device", "precision", "quantize")


class Tasks:
    """write new tasks, and keep those that the agent sometimes fails"""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("agent", nargs="?", metavar="AGENT", help="file.py:function, to try the tasks with")
        add("--out", required=True, type=Path, metavar="FILE", help="a new .jsonl file")
        add("--examples", metavar="FILE", help="a few tasks, whose columns the new ones get")
        add("--about", metavar="TEXT", help="what the agent is asked to do")
        add("--avoid", action="append", default=[], metavar="FILE", help="tasks not to repeat")
        add("--count", type=int, default=50, metavar="N", help="to keep. Default: %(default)s")
        add("--tries", type=int, default=4, metavar="N", help="of each. Default: %(default)s")
        add("--keep-unsolved", action="store_true", help="also keep tasks that it always fails")
        add("--writer-model", metavar="MODEL", help="writes the tasks. Default: --model")
        add("--writer-endpoint", metavar="URL", help="the server that has the writer's model")
        for name, (metavar, summary) in _FLAGS.items():
            add(f"--{name.replace('_', '-')}", metavar=metavar, help=summary)
        add("--config", metavar="FILE", help="the agent's settings, in YAML or TOML")
        add("--set", action="append", default=[], metavar="KEY=VALUE", help="one setting")

    async def run(self, args: argparse.Namespace) -> None:
        settings = read_config(Path(args.config)) if args.config else {}
        settings |= dict(map(parse_assignment, args.set))
        settings |= {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
        _check(args, settings)
        _interrupt_at_once()
        kept, dropped = list[Json](), Counter[str]()
        try:
            with contextlib.redirect_stdout(sys.stderr):  # an agent may print
                async for task in _search(args, settings, dropped):
                    with args.out.open("a" if kept else "x", encoding="utf-8") as file:
                        file.write(json.dumps(task, ensure_ascii=False) + "\n")
                    kept.append(task)
        except KeyboardInterrupt:
            raise AGLError(f"interrupted, with {len(kept)} tasks in {args.out}") from None
        counts = [f"  {count}: {why}" for why, count in (+dropped).most_common()]
        counts = ["Left out:", *counts] * bool(counts)
        if not kept:
            raise AGLError("\n".join(["no task was kept.", *counts]))
        untried = (
            "" if _has_agent(args, settings) else ". None was tried: give an agent and a reward"
        )
        print(f"Wrote {len(kept)} of {args.count} tasks to {args.out}{untried}", *counts, sep="\n")


def _check(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    if not (args.examples or args.about or is_mcp(settings)):
        raise UsageError("say what to write: give --examples, --about or --env mcp:SERVER")
    if not (settings.get("model") or (args.writer_model and not _has_agent(args, settings))):
        raise UsageError("--model is required")
    if args.count < 1 or args.tries < 2:
        raise UsageError("--count must be at least 1, and --tries at least 2")
    if settings.get("judge") and not _has_agent(args, settings):
        raise UsageError("--judge compares an agent's tries: give AGENT, --command or --env")
    if not str(settings.get("seed", 0)).isdecimal():
        raise UsageError("--seed must be a whole number")
    if args.out.suffix != ".jsonl" or args.out.exists():
        raise UsageError(f"{args.out}: give --out a .jsonl file that does not exist yet")
    try:  # now, and not after an hour's work
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.touch()
        args.out.unlink()
    except OSError as error:
        raise UsageError(f"{args.out}: cannot be written ({error.strerror})") from None


def _has_agent(args: argparse.Namespace, settings: dict[str, Any]) -> bool:
    if is_mcp(settings):
        return any(settings.get(name) for name in ("reward", "rewards", "judge"))
    return bool(args.agent or any(settings.get(name) for name in ("command", "env", "reward")))


def _interrupt_at_once() -> None:
    """An evaluation blocks this event loop, so the loop's own handlers would never run."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends two, and clean-up must end
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(NotImplementedError):  # Windows
            # The loop restores the usual handlers when it closes.
            asyncio.get_running_loop().add_signal_handler(number, lambda: None)
            signal.signal(number, interrupt)


async def _search(
    args: argparse.Namespace, settings: dict[str, Any], dropped: Counter[str]
) -> AsyncIterator[Json]:
    examples = load_tasks(args.examples) if args.examples else []
    avoided = [task for path in args.avoid for task in load_tasks(path)]
    is_tried, tools = _has_agent(args, settings), []
    if is_tried or is_mcp(settings):
        sample = examples[0] if examples else {"question": "Hello.", "answer": "Hello."}
        tools = await probe(args.agent, sample, settings)
    if is_mcp(settings) and not tools:
        raise UsageError("the MCP server's agent offered the model no tools")
    if not (brief := Brief(args.about, examples, tools if is_mcp(settings) else [])).columns:
        raise UsageError(f"{args.examples}: its tasks have no column in common")
    if any(brief.main_column not in task for task in avoided):
        raise UsageError(f"--avoid: a task has no `{brief.main_column}` to compare with")
    seen, missing = Seen(brief.main_column, avoided), args.count
    for task in examples:
        seen.add(brief.own(task))
    draws = random.Random(int(settings.get("seed", 0)))
    for _ in range(_ROUNDS):
        calls = math.ceil(missing * (2 if is_tried else 1.2) / PER_CALL)
        writer = _writer(args, settings) | {"seed": draws.getrandbits(31)}
        replies = ask_writer([brief.request(draws) for _ in range(calls)], writer, 1.0)
        written = [task for reply in replies for task in brief.tasks_in(reply)]
        whole = list(filter(None, written))
        new = list(filter(seen.add, whole))
        tasks = confirmed(new, brief, functools.partial(ask_writer, settings=writer, temperature=0))
        dropped["the writer gave no task with the right columns"] += len(written) - len(whole)
        dropped["a near copy"] += len(whole) - len(new)
        dropped["the writer gave another answer when asked again"] += len(new) - len(tasks)
        if tasks and is_tried:
            returns = await try_tasks(args.agent, tasks, args.tries, settings)
            reasons = [_why_not(each, args, settings) for each in returns]
            dropped.update(filter(None, reasons))
            tasks = [task for task, why in zip(tasks, reasons, strict=True) if not why]
        for task in tasks[:missing]:
            has_ids = bool(examples) and "id" in examples[0]
            yield ({"id": f"new-{draws.getrandbits(48):012x}"} if has_ids else {}) | task
        dropped["more than --count"] += len(tasks[missing:])
        if (missing := missing - len(tasks)) <= 0:
            return


def _writer(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    if args.writer_endpoint:
        return {"model": args.writer_model or settings["model"], "endpoint": args.writer_endpoint}
    own = {name: settings[name] for name in _REACHING if name in settings}
    return own | ({"model": args.writer_model} if args.writer_model else {})


def _why_not(
    returns: list[float], args: argparse.Namespace, settings: dict[str, Any]
) -> str | None:
    if len(returns) < 2:
        return "it could not be scored twice"
    if not are_equal(returns):
        return None
    if settings.get("judge") and returns[0] > 0:  # a try that fails scores 0, and a tie 0.5
        return "the judge preferred none of its tries"
    if reaches(returns[0], float(settings.get("success_reward", 1))):
        return "the agent always solved it"
    return None if args.keep_unsolved else "the agent never solved it (see --keep-unsolved)"
