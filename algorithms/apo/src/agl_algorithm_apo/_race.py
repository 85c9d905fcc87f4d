"""Successive halving: candidates run on growing samples of tasks, so a poor one costs little."""

import math
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from agl.plugin import Standing, reaches, worst_case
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


def _gaps(challenger: Candidate, leader: Candidate) -> list[float]:
    count = len(challenger.rewards)
    both = worst_case([*challenger.rewards, *leader.rewards])
    return [ours - theirs for ours, theirs in zip(both[:count], both[count:], strict=False)]


def _standard_error(gaps: Sequence[float]) -> float:
    return statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else math.inf


def _is_behind(challenger: Candidate, leader: Candidate) -> bool:
    gaps = _gaps(challenger, leader)
    return statistics.fmean(gaps) + _standard_error(gaps) < 0


def led(leader: Candidate, others: Sequence[Candidate]) -> list[Candidate]:
    """Ranks them, but a new leader must lose on no task, or be a standard error ahead.

    Of many candidates that are no better, one is nearly always a little ahead by chance.
    """

    def may_lead(candidate: Candidate) -> bool:
        gaps = _gaps(candidate, leader)
        return reaches(min(gaps), 0) or statistics.fmean(gaps) > _standard_error(gaps)

    order = ranked([leader, *others])
    first = next(filter(may_lead, order))
    return [first, *(each for each in order if each is not first)]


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
