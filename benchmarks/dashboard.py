"""Seconds to open each view of the dashboard in a fresh page, with many rollouts stored."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measuring import AGL, ROOT

from agl.plugin import Outcome, Resource, Rollout, Span, load_plugin

sys.path.insert(0, str(ROOT / "tests"))
import services

A_STEP = 100
METRICS = ["reward", "entropy", "step_kl", "grad_norm", "loss", *(f"other_{n}" for n in range(15))]
METRICS += [f"reward_p{n}" for n in (10, 25, 50, 75, 90)]
VIEWS = ["overview", "rollouts", "rollouts?text=absent", "rollouts?order=highest&mode=val"]
VIEWS += [
    "rollout?id=r-7-3",
    "group?mode=train&step=7&group=1",
    "tasks",
    "prompts",
    "dropped",
    "reviews",
]


def call(attempt: str) -> Span:
    message = {"role": "assistant", "content": "word " * 40}
    choice = {
        "message": message,
        "finish_reason": "stop",
        "token_ids": [7] * 40,
        "logprobs": [-0.5] * 40,
    }
    fields = {
        "messages": [{"role": "user", "content": "word " * 200}],
        "choices": [choice],
        "tools": [],
    }
    fields |= {
        "prompt_ids": [7] * 200,
        "prompt_tokens": 200,
        "completion_tokens": 40,
        "policy_version": 0,
    }
    fields |= {"schema": None, "token_error": None, "temperature": 1.0}
    return Span("call", attempt, "chat", "model", 0, 1, attributes=fields)


async def fill(folder: Path, count: int) -> None:
    (folder / "run.json").write_text(json.dumps({"format": 1, "id": "big"}))
    store, draws = load_plugin("store", "sqlite")(f"sqlite:///{folder}/store.db"), random.Random(0)
    await store.open()
    for step in range(count // A_STEP):
        mode = "train" if step % 50 else "val"
        tasks = (
            {"question": f"What is {draws.random()} of the total? " * 4} for _ in range(A_STEP)
        )
        await store.enqueue(
            [
                Rollout(
                    f"r-{step}-{n}",
                    "big",
                    task,
                    mode,
                    step,
                    n // 10 if step % 50 else n,
                    resources={"prompt": step},
                )
                for n, task in enumerate(tasks)
            ]
        )
        claims = await store.claim("big", "filler", A_STEP, 600)
        await asyncio.gather(*(store.add_spans(c.attempt.id, [call(c.attempt.id)]) for c in claims))
        await asyncio.gather(*(store.finish(c.attempt.id, Outcome(draws.random())) for c in claims))
        reasons = draws.choices(
            [None, "equal_rewards", "awaiting_review"], [70, 29.5, 0.5], k=A_STEP
        )
        await store.account({c.rollout.id: why for c, why in zip(claims, reasons, strict=True)})
        names = METRICS + ["val_reward"] * (mode == "val")
        await store.put_metrics("big", step, {name: draws.random() for name in names})
        await store.put_resource(
            "big", Resource("prompt", "prompt", f"Try {step // 50} times.", step)
        )
    await store.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    count, seconds = parser.parse_args().rollouts, {view: [] for view in VIEWS}
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(fill(Path(scratch), count))
        command = [*AGL, "ui", scratch, "--port", port := services.free_port()]
        with (
            services.Process(command, Path(scratch, "log"), port) as ui,
            services.browser(services.program("chromium")) as browser,
        ):
            for view in VIEWS * 3:
                with browser.new_page() as page:
                    started = time.monotonic()
                    page.goto(f"{ui.url}/ui/#{view}")
                    page.wait_for_selector("main .card")
                    seconds[view].append(time.monotonic() - started)
                    if view == "overview":
                        page.wait_for_selector("main[data-shown] .chart .curve")
                        seconds.setdefault("its curves", []).append(time.monotonic() - started)
    print(json.dumps({view: round(median(times), 2) for view, times in seconds.items()}))
