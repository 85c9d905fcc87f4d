"""What one step trains on."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from agl.plugin import GroupOptions, Scored, Trajectory, Triplet, sift

# The calls of one rollout, each with its advantage: one number, or one for each token.
Credited = list[tuple[Triplet, float | list[float]]]
Groups = Sequence[Sequence[Trajectory]]
Selects = Callable[[Triplet], bool]


@dataclass
class Batch:
    rollouts: list[Credited] = field(default_factory=list)
    verdicts: dict[str, str | None] = field(default_factory=dict)
    """For every rollout, why it is left out, or None."""

    @property
    def triplets(self) -> list[Triplet]:
        return [call for calls in self.rollouts for call, _ in calls]

    def rivals(
        self, groups: Groups, selects: Selects, options: GroupOptions
    ) -> Iterator[list[Scored]]:
        """For each group and each policy in it, the usable rollouts with that policy's calls."""
        for group in groups:
            scored, reasons = sift(group, selects, options)
            self.verdicts |= reasons
            for policy in dict.fromkeys(call.policy for each in scored for call in each.calls):
                parts = (_part(each, policy) for each in scored)
                yield [part for part in parts if part.calls]

    def take(self, rollout: Scored, advantages: Sequence[float | list[float]]) -> None:
        self.rollouts.append(list(zip(rollout.calls, advantages, strict=True)))
        self.verdicts[rollout.id] = None

    def leave(self, rollouts: Sequence[Scored], reason: str) -> None:
        """A rollout counts as trained on if any of its policies was."""
        for rollout in rollouts:
            self.verdicts.setdefault(rollout.id, reason)


def why_incomparable(rewards: Sequence[Sequence[float]]) -> str | None:
    """`rewards` holds a list for each rollout."""
    if len(rewards) < 2:
        return "group_too_small"
    flat = [reward for each in rewards for reward in each]
    return "equal_rewards" if math.isclose(min(flat), max(flat), rel_tol=1e-12) else None


def _part(rollout: Scored, policy: str | None) -> Scored:
    own = [index for index, call in enumerate(rollout.calls) if call.policy == policy]
    calls, rewards = ([each[i] for i in own] for each in (rollout.calls, rollout.step_rewards))
    return dataclasses.replace(rollout, calls=calls, step_rewards=rewards)
