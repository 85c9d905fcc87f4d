"""Pays 1 if the shop ends as the customer wanted, with no other order changed."""

import json
from typing import Any


async def score(task: dict[str, Any], episode: Any) -> float:
    return float(json.loads(await episode.call_tool("audit")) == task["changes"])
