"""Time one claim on each store with 10,000 rollouts stored, and with 1,000,000.

Half of them have ended and half wait, in one run. Prints the medians of 300 claims as JSONL.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import services

from agl.plugin import Outcome, Rollout, Store, load_plugin

_BATCH = 5000


async def _fill(store: Store, count: int) -> None:
    for start in range(0, count, _BATCH):
        # Ids in no order, as real ones are.
        ids = (f"{hash(str(n)):x}-{n}" for n in range(start, start + _BATCH))
        await store.enqueue([Rollout(id, "run", {"question": "x" * 100}) for id in ids])
        if start + _BATCH <= count // 2:
            await store.rewind("run", None)


async def _median_ms(store: Store) -> float:
    seconds = []
    for _ in range(300):
        started = time.perf_counter()
        (claim,) = await store.claim("run", "runner", 1, 60)
        seconds.append(time.perf_counter() - started)
        await store.finish(claim.attempt.id, Outcome(1.0))
        await asyncio.sleep(0.02)  # over some seconds, so that no one hiccup decides
    return 1000 * statistics.median(seconds)


async def _measure(kind: str, count: int) -> float:
    with services.database(kind) as (url, _):
        store = load_plugin("store", kind)(url)
        await store.open()
        await _fill(store, count)
        median = await _median_ms(store)
        await store.close()
    return median


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=["sqlite", "postgresql", "mongodb"])
    for kind in parser.parse_args().stores:
        few, many = (asyncio.run(_measure(kind, count)) for count in (10_000, 1_000_000))
        figures = {"ms_at_10k": few, "ms_at_1m": many, "ratio": many / few}
        print(
            json.dumps({"store": kind} | {k: round(v, 2) for k, v in figures.items()}), flush=True
        )
