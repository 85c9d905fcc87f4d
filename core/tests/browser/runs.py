"""Small real runs, in each state that a run can be in."""

import contextlib
import itertools
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import (
    AGL,
    BANDIT,
    agent_file,
    agl_in_thread,
    ask,
    fit_bandit,
    post,
    say,
    summary,
    wait_until,
    wants_b,
    write_jsonl,
)

import agl

# Each held-out task's reward at the first validation and at the last.
FATES = {
    "fixed": (0, 1),
    "fixed too": (0, 1),
    "always right": (1, 1),
    "half right": (0, 0.5),
    "always wrong": (0, 0),
    "crashes after a reply": (1, "late"),
    "crashes at once": (1, "early"),
    "never runs": ("early", "early"),
}
SMALL = {"group_size": 4, "tasks_per_step": 4, "refill": 1, "attempts": 1}


def train_with_failures(folder, **settings):
    seen = Counter()

    def solve(task, llm):
        if "name" not in task:
            return {"a": 0, "b": 1, "c": 0}[ask(llm, "Pick a letter.")]  # "d" crashes it
        fate = FATES[task["name"]][seen[task["name"]]]
        seen[task["name"]] += 1
        if fate != "early":
            ask(llm, task["name"])
        return float(fate)

    val = [{"name": name, "answer": "yes" if n < 5 else "no"} for n, name in enumerate(FATES)]
    return fit_bandit(solve, folder, val=val, **SMALL | settings)


def evaluate(folder, tasks, baseline=None, agent=None, **settings):
    """Each task holds its reward under each model's name."""

    def solve(task, llm):
        ask(llm, str(task.get("q")))
        return task[llm.model]

    usual = {"model": "new", "engine": "scripted", "adapters": [], "attempts": 1}
    trainer = agl.Trainer(run=folder / "run", **usual | settings)
    return trainer.evaluate(agent or solve, tasks, baseline=baseline)


def evaluate_twice(folder):
    first = write_jsonl(folder / "easy.jsonl", [{"q": n, "new": int(n < 3)} for n in range(4)])
    rewards = [(1, 0), (1, 0), (1, 1), (0, 1), (0, 0), (0, 0), (0, 0), (0, 0)]
    rows = [{"q": n, "new": new, "old": old} for n, (new, old) in enumerate(rewards)]
    evaluate(folder, first)
    evaluate(folder, write_jsonl(folder / "hard.jsonl", rows), baseline="old")


def _has(folder, succeeded):
    """Whether this many rollouts have succeeded, and the rest have begun."""
    if not (folder / "run/run.log").exists():
        return False
    counts = summary(folder / "run")["rollouts"]
    return (counts["succeeded"], counts["queued"]) == (succeeded, 0)


@contextlib.contextmanager
def _held_up(folder, answered, run):
    """Runs `run(wait)` in a thread. `wait` blocks all but its first few calls, until the end."""
    gate, calls = threading.Event(), itertools.count()

    def finish():
        gate.set()
        running.result()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, lambda: next(calls) < answered or gate.wait())
        try:
            wait_until(lambda: running.result() if running.done() else _has(folder, answered))
            yield finish
        finally:
            finish()


def live_training(folder, **settings):
    """Of the 16 rollouts of step 2, five have finished."""

    def run(wait):
        def solve(task, llm):
            return wait() and wants_b(task, llm)

        return fit_bandit(solve, folder, **SMALL | settings)

    return _held_up(folder, 21, run)


def live_evaluation(folder, **settings):
    """Three of its eight tasks have finished. Yields what lets it go on to its end."""

    def run(wait):
        rewards = itertools.cycle((0, 1))
        tasks = [{"n": n} for n in range(8)]
        return evaluate(folder, tasks, agent=lambda task: wait() and next(rewards), **settings)

    return _held_up(folder, 3, run)


_HANGING = """
import itertools
calls = itertools.count()

def solve(task, llm):
    if next(calls) >= {answered}:
        time.sleep(600)
    return float(ask(llm, "Pick a letter.") == "b")
"""


def end_by_signal(folder, ending, mode):
    """Training ends with 5 of the 16 rollouts of step 2 done, and an evaluation with 3 of its 4."""
    answered = 21 if mode == "train" else 3
    agent = agent_file(folder, _HANGING.format(answered=answered))
    data = write_jsonl(folder / "tasks.jsonl", [{"id": n} for n in range(4)])
    settings = {"adapters": [], "executor": "inline"}
    if mode == "train":
        command, settings = ["train", agent, "--train", data], settings | SMALL | {"engine": BANDIT}
    else:
        command, settings = ["eval", agent, "--data", data], settings | {"engine": "scripted"}
    command += ["--model", "m", "--run", folder / "run"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    with subprocess.Popen([*AGL, *command]) as process:
        try:
            wait_until(lambda: process.poll() is not None or _has(folder, answered))
            assert process.poll() is None
        finally:
            process.send_signal(ending)


@contextlib.contextmanager
def hosting(folder, *model):
    arguments = model or ("m", "--set", "engine=scripted")
    with agl_in_thread("host", *arguments, "--record", folder / "run") as url:
        yield agl.LLM(f"{url}/v1", "any", "m")


def record_conversations(folder):
    """Three have a reward, and one waits for it. Returns their last replies."""
    replies = []
    with hosting(folder) as llm:
        for topic, reward in (("parcel", 0.8), ("invoice", 0), ("password", -1), ("refund", None)):
            history = say(f"Where is my {topic}?")
            history.append(post(llm, {"messages": history})[1]["choices"][0]["message"])
            replies.append(post(llm, {"messages": history + say(f"Send the {topic} to Zoë.")})[1])
            if reward is not None:
                post(llm, {"id": replies[-1]["id"], "reward": reward}, path="/rewards")
    return replies
