"""Successive halving: candidates run on growing samples of tasks, so a poor one costs little."""

import math
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from agl.plugin import Standing, worst_case
from agl_algorithm_apo._templates import Example, with_examples

Rewards = list[float | None]


@dataclass
class Candidate:
    templates: dict[str, str]
    """Without their examples."""
    examples: dict[str, list[Example]] = field(default_factory=dict)
    rewards: Rewards = field(default_factory=list)
    """The returns on the race's first tasks. None where the rollout failed."""

    @property
    def prompts(self) -> dict[str, str]:
        pairs = self.templates.items()
        return {name: with_examples(text, self.examples.get(name, [])) for name, text in pairs}


def standings(candidates: Sequence[Candidate]) -> list[Standing]:
    return Standing.of_each([each.rewards for each in candidates])


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The earlier one wins a tie."""
    order = sorted(range(len(candidates)), key=standings(candidates).__getitem__, reverse=True)
    return [candidates[index] for index in order]


def _is_behind(challenger: Candidate, leader: Candidate) -> bool:
    count = len(challenger.rewards)
    both = worst_case([*challenger.rewards, *leader.rewards])
    gaps = [ours - theirs for ours, theirs in zip(both[:count], both[count:], strict=False)]
    error = statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else math.inf
    return statistics.fmean(gaps) + error < 0


async def race(
    challengers: Sequence[Candidate],
    leader: Candidate,
    first_sample: int,
    try_on: Callable[[Candidate, int], Awaitable[None]],
) -> list[Candidate]:
    """Each round halves them and doubles the sample. Returns those that ran all the tasks.

    `try_on(candidate, n)` extends its rewards to the first n tasks, if the budget allows.
    """
    alive, size, whole = list(challengers), first_sample, len(leader.rewards)
    while alive:
        size = min(size, whole)
        for candidate in alive:
            await try_on(candidate, size)
        alive = [each for each in alive if len(each.rewards) == size]
        if size == whole:
            break
        alive = [each for each in ranked(alive) if not _is_behind(each, leader)]
        alive, size = alive[: math.ceil(len(alive) / 2)], size * 2
    return alive
