"""What one step trains on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from agl.plugin import GroupOptions, Scored, Span, Trajectory, Triplet, sides, sift

# The calls of one rollout, each with its advantage: one number, or one for each token.
Credited = list[tuple[Triplet, float | list[float]]]
Groups = Sequence[Sequence[Trajectory]]
Selects = Callable[[Triplet], bool]


@dataclass
class Batch:
    rollouts: list[Credited] = field(default_factory=list)
    verdicts: dict[str, str | None] = field(default_factory=dict)
    """For every rollout, why it is left out, or None."""
    calls: dict[str, Span] = field(default_factory=dict)
    """The request behind each triplet, by its `call_id`."""
    _tokens: dict[str, int] = field(default_factory=dict)

    @property
    def wasted_tokens(self) -> int:
        """Those that were sampled in groups of equal reward, and left out."""
        return sum(n for id, n in self._tokens.items() if self.verdicts.get(id) == "equal_rewards")

    @property
    def triplets(self) -> list[Triplet]:
        return [call for calls in self.rollouts for call, _ in calls]

    def rivals(
        self, groups: Groups, selects: Selects, options: GroupOptions
    ) -> Iterator[list[Scored]]:
        """For each group and each side in it, the usable rollouts with that side's calls."""
        for group in groups:
            self.verdicts |= sift(group, selects, options)[1]
            for each in group:
                self.calls |= {call.id: call for call in each.calls}
                self._tokens[each.rollout.id] = sum(len(c.response_ids) for c in each.triplets)
            yield from sides(group, selects, options)

    def take(self, rollout: Scored, advantages: Sequence[float | list[float]]) -> None:
        self.rollouts.append(list(zip(rollout.calls, advantages, strict=True)))
        self.verdicts[rollout.id] = None

    def leave(self, rollouts: Sequence[Scored], reason: str) -> None:
        """A rollout counts as trained on if any of its sides was."""
        for rollout in rollouts:
            self.verdicts.setdefault(rollout.id, reason)
