"""An attempt's time limit. The clock stops while the agent waits for the gateway."""

import asyncio
import json
import time
import urllib.request

from agl._contracts.chat import LLM
from agl._gateway import stopwatch

_LEAST_WAIT = 0.1


async def ends_in_time(working: asyncio.Task[object], limit: float, llm: LLM) -> bool:
    began, left = time.monotonic(), limit
    while left > 0 and not (await asyncio.wait([working], timeout=max(left, _LEAST_WAIT)))[0]:
        # Read the clock first, so that the time of this request is not charged to the agent.
        elapsed = time.monotonic() - began
        left = limit - elapsed + await asyncio.to_thread(_waited, llm)
    return working.done()


def _waited(llm: LLM) -> float:
    url = llm.base_url.removesuffix("/v1") + stopwatch.ROUTE
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {llm.api_key}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["seconds"]
    except OSError:  # the attempt or the run has ended
        return 0.0
