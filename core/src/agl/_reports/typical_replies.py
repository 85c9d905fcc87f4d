"""The most common replies in groups of equal reward, to quote in a diagnosis."""

from collections import Counter

from agl._contracts.rollouts import Filter
from agl._contracts.store import StoreReader
from agl._contracts.triplets import read_trajectory

_READ, _QUOTED, _CHARACTERS = 24, 2, 120


async def typical_replies(store: StoreReader, run: str, step: int) -> list[str]:
    """The commonest last replies of a step, with control characters escaped."""
    counts: Counter[str] = Counter()
    where = Filter(mode="train", step=step, status="succeeded")
    rollouts = await store.scan(run, where, limit=_READ * 8)
    equal = [each for each in rollouts if each.dropped == "equal_rewards"] or rollouts
    for rollout in equal[:: len(equal) // _READ + 1]:
        for call in (await read_trajectory(store, rollout)).calls[-1:]:
            message = call.model_call["choices"][0]["message"]
            text = message.get("content") or str(message.get("tool_calls") or "")
            counts[text[:_CHARACTERS] + "..." * (len(text) > _CHARACTERS)] += 1
    return [repr(text) for text, _ in counts.most_common(_QUOTED)]
