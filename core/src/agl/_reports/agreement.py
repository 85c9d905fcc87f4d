"""How often the judge's verdicts agree with people's scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agl._contracts.rollouts import VERDICTS
from agl._contracts.store import StoreReader
from agl._storage.scanning import scan


@dataclass(frozen=True)
class Agreement:
    """Counts the pairs that the judge compared, and that people scored differently."""

    agreed: int
    tied: int
    disagreed: int


async def agreement(store: StoreReader, run: str, settings: Mapping[str, Any]) -> Agreement | None:
    if not (settings.get("judge") and settings.get("rewards")):  # nobody was asked for scores
        return None
    scored = {e.id: e async for e in scan(store, run, "train") if e.earnings.human_scores}
    verdicts = [
        verdict
        for each in scored.values()
        for id, verdict in each.notes.get(VERDICTS, {}).items()
        if id in scored and each.earnings.human_scores[-1] > scored[id].earnings.human_scores[-1]
    ]
    return Agreement(*map(verdicts.count, (1, 0.5, 0))) if verdicts else None
