"""One process of a race. Its first line of input says where to claim, and its second says go."""

import asyncio
import json
import sys

from agl.plugin import load_plugin


async def _race() -> None:
    name, url, run, sys.path[:] = json.loads(input())
    store = load_plugin("store", name)(url)
    await store.open()
    input("ready\n")
    for _ in range(1000):
        if not (claims := await store.claim(run, "racer", 2, 600)):
            break
        print(*(claim.rollout.id for claim in claims))
    await store.close()


if __name__ == "__main__":
    asyncio.run(_race())
