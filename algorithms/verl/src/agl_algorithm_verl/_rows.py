"""From a batch of rollouts to the rows that verl trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agl.plugin import ScoredRollout, Triplet
from agl_algorithm_rl import Batch

Advantage = float | list[float]


@dataclass
class Row:
    """Calls whose tokens continue exactly. What came between them is masked out."""

    prompt: list[int]
    group: int = 0
    rollout: int = 0
    response: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def leads_to(self, call: Triplet) -> bool:
        return (
            call.prompt_ids[: len(self.prompt) + len(self.response)] == self.prompt + self.response
        )

    def add(self, call: Triplet, advantage: Advantage = 0.0, reward: float = 0.0) -> None:
        between = call.prompt_ids[len(self.prompt) + len(self.response) :]
        skipped, length = [0.0] * len(between), len(call.response_ids)
        by_token = advantage if isinstance(advantage, list) else [advantage] * length
        self.response += between + call.response_ids
        self.mask += [0] * len(between) + [1] * length
        self.logprobs += skipped + (call.logprobs or [0.0] * length)
        self.advantages += skipped + (by_token or [0.0] * length)
        self.rewards += skipped + [0.0] * (length - 1) + [reward]
        self.versions.append(call.policy_version)


def row_of_call(index: int, call: Triplet, advantage: Advantage = 0.0) -> Row:
    row = Row(call.prompt_ids, rollout=index)
    row.add(call, advantage)
    return row


def rows_of_batch(batch: Batch, *, by_token: bool) -> list[Row]:
    rows = []
    for index, ((group, scored), calls) in enumerate(
        zip(batch.sources, batch.rollouts, strict=True)
    ):
        for row in _rows_of_rollout(scored, [advantage for _, advantage in calls], by_token):
            row.group, row.rollout = group, index
            rows.append(row)
    return rows


def _rows_of_rollout(
    rollout: ScoredRollout, advantages: Sequence[Advantage], by_token: bool
) -> list[Row]:
    """An estimator that works `by_token`, as GAE does, finds each step reward at its own call.

    It sees one row at a time, so a row's last token also gets the rewards of later rows.
    """
    rows: list[Row] = []
    returns: list[float] = []
    ahead = rollout.total
    for call, advantage, reward in zip(
        rollout.calls, advantages, rollout.step_rewards, strict=True
    ):
        earlier = reversed(rows) if call.continues is not False else ()
        row = next((row for row in earlier if row.leads_to(call)), None)
        if row is None:
            rows.append(row := Row(call.prompt_ids))
            returns.append(ahead if by_token else rollout.total)
        row.add(call, advantage, reward if by_token else 0.0)
        ahead -= reward
    for row, total in zip(rows, returns, strict=True):
        row.rewards[-1] += total - sum(row.rewards)
    return rows
