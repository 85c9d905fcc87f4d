"""Put rollouts through each store while runners, the server and the database get `kill -9`.

One task in a hundred crashes, hangs or leaks. Prints a line of JSON for each store, and exits 1 if
any other rollout failed, or if a rollout or a span was lost or doubled.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import services
from fault_agent import VICES

import agl
from agl.plugin import load_plugin, read_run

STORES = ("sqlite", "postgresql", "mongodb")
AGENT = f"{Path(__file__).with_name('fault_agent.py').resolve()}:solve"
_LEDGER_BYTES = 3 * 19  # of one rollout, at the least


def fault_run(
    url: str, database: Any, rollouts: int, kills: int, seed: int, bad: float = 0.0
) -> dict[str, Any]:
    started, draw, killed = time.monotonic(), random.Random(seed), Counter[str]()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (ledger := folder / "ledger").touch()
        server = stack.enter_context(services.agl_server(folder, url))
        flags = ["--set", "lease=5", "--set", "concurrency=16", "--set", "adapters="]
        hosts = [
            stack.enter_context(services.agl_runner(folder, server, AGENT, *flags)) for _ in "ab"
        ]
        done = threading.Event()

        def kill(victim: str) -> None:
            if victim == "runner":  # its `agl run` replaces it
                for child in draw.choice(hosts).family()[1:]:
                    child.kill()
                    killed[victim] += 1
                return
            process = {"server": server, "database": database}.get(victim) or draw.choice(hosts)
            process.kill()
            killed[victim] += 1
            time.sleep(draw.uniform(0, 1))
            process.start()

        def wreak() -> None:
            kinds = ["runner", "agl run", "server", *(["database"] if database else [])]
            victims = draw.sample((kinds * kills)[:kills], kills)
            for share, victim in zip(
                sorted(draw.uniform(0.02, 0.9) for _ in victims), victims, strict=True
            ):
                while ledger.stat().st_size < share * rollouts * _LEDGER_BYTES:
                    if done.wait(0.005):
                        return
                kill(victim)

        tasks = [{"n": n, "ledger": str(ledger)} for n in range(rollouts)]
        for task, vice in zip(draw.sample(tasks, round(bad * rollouts)), itertools.cycle(VICES)):
            task["vice"] = vice
        limits: dict[str, Any] = {"attempts": 2, "timeout": 12} if bad else {"attempts": 20}
        trainer = agl.Trainer(
            model="none", engine="scripted", server=server.url, run=folder / "run", **limits
        )
        with ThreadPoolExecutor(1) as pool:
            wreaking = pool.submit(wreak)
            try:
                stopped_by = trainer.evaluate(None, tasks).error
            finally:
                done.set()
            wreaking.result()
        if stopped_by:
            raise RuntimeError(f"the evaluation stopped early: {stopped_by}")
        report = {"seconds": round(time.monotonic() - started), "kills": dict(killed)}
        return report | asyncio.run(_audit(url, folder, rollouts))


async def _audit(url: str, folder: Path, expected: int) -> dict[str, Any]:
    acknowledged = defaultdict(set)
    for line in (folder / "ledger").read_text().splitlines():
        number, span_id = line.split()
        acknowledged[int(number)].add(span_id)
    store = load_plugin("store", url.partition(":")[0])(url)
    await store.open()
    once, lost, retries = set(), 0, Counter[str]()
    culprits = Counter[str]()
    for trajectory in await read_run(folder / "run"):
        rollout, number = trajectory.rollout, trajectory.rollout.task["n"]
        *earlier, last = attempts = await store.attempts(rollout.id)
        stored = {span.id for attempt in attempts for span in await store.spans(attempt.id)}
        lost += len(acknowledged[number] - stored)
        retries.update(attempt.reason or attempt.status for attempt in earlier)
        if vice := rollout.task.get("vice"):
            culprits[f"{vice}: {rollout.reason}"] += 1
            continue
        # Its success was acknowledged, and so were the spans that its runner shipped before it.
        received = [s.attributes["message"] for s in trajectory.spans if s.kind == "message"]
        lost += 2 - len(received)
        counted = (rollout.reward, rollout.attempt_id, len(trajectory.triplets))
        succeeded = [attempt for attempt in attempts if attempt.status == "succeeded"]
        if counted == (number, last.id, 2) and succeeded == [last]:
            once ^= {number}
    await store.close()
    return {
        "rollouts": expected,
        "bad_tasks": dict(culprits),
        "ended_once": len(once),
        "retries": dict(retries),
        "spans_acknowledged": sum(map(len, acknowledged.values())) + 2 * len(once),
        "spans_lost": lost,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=STORES)
    parser.add_argument("--rollouts", type=int, default=5000)
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bad", type=float, default=0.01, help="the share of tasks with a vice")
    args, sound = parser.parse_args(), True
    for kind in args.stores:
        with services.database(kind) as (url, process):
            result = fault_run(url, process, args.rollouts, args.kills, args.seed, args.bad)
        print(json.dumps({"store": kind} | result), flush=True)
        others = args.rollouts - round(args.bad * args.rollouts)
        sound &= result["ended_once"] == others and not result["spans_lost"]
    sys.exit(not sound)
