"""What one step trains on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from agl.plugin import GroupOptions, ScoredGroup, ScoredRollout, Trajectory, Triplet

# The calls of one rollout, each with its advantage: one number, or one for each token.
# The list is empty if the learner computes them.
CallAdvantages = list[tuple[Triplet, float | list[float]]]
Groups = Sequence[Sequence[Trajectory]]
Selects = Callable[[Triplet], bool]


@dataclass
class Batch:
    rollouts: list[CallAdvantages] = field(default_factory=list)
    verdicts: dict[str, str | None] = field(default_factory=dict)
    """For every rollout's id, why it is left out, or None if it trains."""
    sources: list[tuple[int, ScoredRollout]] = field(default_factory=list)
    """For each of `rollouts` that came from a group: its subgroup's number, and what it earned."""
    scored: dict[int, list[float]] = field(default_factory=dict)
    """By a call's `id()`, the learner's log-probabilities under the weights before the step."""
    lowest_return: float = math.inf
    """Among the rollouts that were compared."""
    _subgroup: int = 0
    _tokens: dict[str, int] = field(default_factory=dict)

    @property
    def wasted_tokens(self) -> int:
        """Those that were sampled in groups of equal reward, and left out."""
        return sum(n for id, n in self._tokens.items() if self.verdicts.get(id) == "equal_rewards")

    @property
    def trained_tokens(self) -> int:
        return sum(len(call.response_ids) for call in self.triplets)

    @property
    def triplets(self) -> list[Triplet]:
        return [call for calls in self.rollouts for call, _ in calls]

    def subgroups(
        self, groups: Groups, selects: Selects, options: GroupOptions
    ) -> Iterator[list[ScoredRollout]]:
        """Each list of rollouts to compare. Those that cannot train get their verdict here."""
        for group in groups:
            scored = ScoredGroup(group, selects, options)
            self.verdicts |= scored.dropped
            for each in group:
                self._tokens[each.rollout.id] = sum(len(c.response_ids) for c in each.triplets)
            for subgroup in scored.subgroups:
                self._subgroup += 1
                self.lowest_return = min([self.lowest_return, *(each.total for each in subgroup)])
                yield subgroup

    def add(self, rollout: ScoredRollout, advantages: Sequence[float | list[float]]) -> None:
        self.rollouts.append(list(zip(rollout.calls, advantages, strict=True)))
        self.sources.append((self._subgroup, rollout))
        self.verdicts[rollout.id] = None

    def drop(self, rollouts: Sequence[ScoredRollout], reason: str) -> None:
        """A rollout that trains in another subgroup keeps that verdict."""
        for rollout in rollouts:
            self.verdicts.setdefault(rollout.id, reason)
