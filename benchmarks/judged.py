"""Lessons for unchanged agents, and training from a judge alone, on real models.

Each job is measured by held-out answers, which the judge never sees. A job that has ended is not
run again, and one that was stopped resumes.
"""

import argparse
import asyncio
import json
import random
import shlex
import sys
from pathlib import Path
from typing import Any

from judged_agents import CITIES, Task, is_right
from measuring import ROOT, Failed, train

from agl._reports.scores import change
from agl.plugin import StoredRun

AGENTS = Path(__file__).resolve().with_name("judged_agents.py")
GRANITE = "ibm-granite/granite-4.0-350m"
PEOPLE = ("Ann", "Bob", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana")
RUBRIC = "It names the one city that the question asks for, and no other city."
NAMES = ("lessons-command", "lessons-smolagents", "lessons-smolagents-one-word")
NAMES += ("judge-apo", "judge-grpo", "brevity-grpo")
TRAINING_TASKS = 200


def tasks(count: int) -> list[Task]:
    draws, made = random.Random(0), {}
    while len(made) < count:
        person, cities, when = draws.choice(PEOPLE), draws.sample(CITIES, 2), draws.randrange(2)
        asked = ("Where did {} live before?", "Where does {} live now?")[when].format(person)
        made[f"{person} moved from {cities[0]} to {cities[1]}. {asked}"] = cities[when]
    return [{"question": question, "answer": answer} for question, answer in made.items()]


def job(name: str, args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The agent, and the settings."""
    command = f"--command={shlex.join([sys.executable, '-S', str(AGENTS)])}"
    judge = {"judge": RUBRIC, "judge_model": args.judge_model}
    prompts = {"algorithm": "apo", "model": args.model, "steps": args.prompt_steps}
    prompts |= {"race_tasks": 32, "critic_tokens": 128}
    smolagents = prompts | {"python": args.smolagents}
    weights = {"model": args.model, "steps": args.weight_steps}
    weights |= {"tasks_per_step": 4, "group_size": 4}  # a verdict takes seconds on a CPU
    return {
        "lessons-command": (command, prompts | {"reward": f"{AGENTS}:score"}),
        "lessons-smolagents": (f"{AGENTS}:smolagent", smolagents),
        "lessons-smolagents-one-word": (f"{AGENTS}:smolagent_one_word", smolagents),
        "judge-apo": (command, prompts | judge),
        "judge-grpo": (f"{AGENTS}:unscored", weights | judge),
        "brevity-grpo": (f"{AGENTS}:brief", weights),
    }[name]


async def measured(path: Path, *, is_scored: bool) -> dict[str, Any]:
    """`is_scored` says that the run's reward was the answers' own."""
    right, verdicts = {}, []
    async with StoredRun.open(path) as run:
        async for rollout in run.rollouts():
            right[rollout.id] = is_scored and bool(rollout.reward)
            if not is_scored and rollout.reward is not None:
                *_, reply = (await run.trajectory(rollout)).conversation()
                right[rollout.id] = is_right(rollout.task, reply["content"] or "")
            given = rollout.notes.get("verdicts", {})
            verdicts += [(rollout.id, other, score) for other, score in given.items()]
        found = (await run.reading()).validation
    assert found and found.before
    before, after = ([right[r.id] for r in each.rollouts] for each in (found.before, found.after))
    # Within a group a verdict is stored on both sides, and so is counted once.
    decided = {
        (a, b) if right[a] else (b, a): score if right[a] else 1 - score
        for a, b, score in verdicts
        if right[a] != right[b]
    }
    counts = map(list(decided.values()).count, (1, 0.5, 0))
    return {
        "before": sum(before) / len(before),
        "after": sum(after) / len(after),
        "change": (gain := change(before, after)) and vars(gain),
        "change_in_reward": found.change and vars(found.change),
        "verdicts_where_one_was_right": dict(zip(("right", "tie", "wrong"), counts, strict=True)),
        "rows": after,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    add("--model", default=GRANITE, help="the agent's. It is its own critic")
    add("--judge-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--smolagents", default=ROOT / ".envs/traced/bin/python", help="a Python that has it")
    add("--held-out", type=int, default=60)
    add("--prompt-steps", type=int, default=3)
    add("--weight-steps", type=int, default=8)
    add("--trial", action="store_true", help="score on other tasks than those that are reported")
    add("--may-give-up", action="store_true", help="so that the shortest reply is a wrong one")
    add("--set", action="append", default=[], metavar="KEY=VALUE")
    add("--out", type=Path, default=Path("runs/judged"))
    args, rows = parser.parse_args(), {}
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no job {min(unknown)}: choose from {', '.join(NAMES)}")
    out = args.out.resolve() / ("trial" if args.trial else "reported")
    out = out / "may-give-up" if args.may_give_up else out
    out.mkdir(parents=True, exist_ok=True)
    made, flags = tasks(TRAINING_TASKS + 2 * args.held_out), []
    if args.may_give_up:
        made = [task | {"may_give_up": True} for task in made]
    held_out = made[TRAINING_TASKS + args.trial :: 2]
    for part, own in (("train", made[:TRAINING_TASKS]), ("val", held_out)):
        (out / f"{part}.jsonl").write_text("".join(f"{json.dumps(task)}\n" for task in own))
        flags += [f"--{part}", out / f"{part}.jsonl"]
    for name in args.names:
        if not (saved := out / f"{name}.json").exists():
            agent, settings = job(name, args)
            settings |= {"val_every": 1000} | ({} if "python" in settings else {"adapters": "[]"})
            settings |= dict(each.split("=", 1) for each in args.set)
            try:
                lessons = train(agent, out / name, flags, settings).last_json()["lessons"]
            except Failed as error:  # the other jobs still run
                print(name, "failed:", error, flush=True)
                continue
            found = asyncio.run(measured(out / name, is_scored=name.startswith("lessons")))
            saved.write_text(json.dumps(found | {"lessons": lessons}))
        rows[name] = (result := json.loads(saved.read_text())).pop("rows")
        print(name, json.dumps(result), flush=True)
    if {"judge-grpo", "brevity-grpo"} <= rows.keys():
        print("judge-grpo over brevity-grpo:", change(rows["brevity-grpo"], rows["judge-grpo"]))


if __name__ == "__main__":
    main()
