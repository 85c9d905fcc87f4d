"""From a group of rollouts to the rows that verl trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from agl.plugin import GroupOptions, ScoredGroup, ScoredRollout, Trajectory, Triplet, skip_reason


@dataclass
class Row:
    """Calls whose tokens continue exactly. What came between them is masked out."""

    prompt: list[int]
    response: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    subgroup: int = 0
    """Rows are compared only with those of the same subgroup of their group."""

    def leads_to(self, call: Triplet) -> bool:
        return (
            call.prompt_ids[: len(self.prompt) + len(self.response)] == self.prompt + self.response
        )

    def add(self, call: Triplet, reward: float) -> None:
        between = call.prompt_ids[len(self.prompt) + len(self.response) :]
        self.response += between + call.response_ids
        self.mask += [0] * len(between) + [1] * len(call.response_ids)
        self.logprobs += [0.0] * len(between) + call.logprobs
        self.rewards += [0.0] * (len(self.response) - len(self.rewards) - 1) + [reward]
        self.versions.append(call.policy_version)


def filler(reward: float = 0.0, *, counts: bool = False) -> Row:
    """verl needs a row for each task. Unless this one `counts`, it is not in the loss."""
    return Row([0], [0], [int(counts)], [0.0], [reward], [0])


def rows_of(rollout: ScoredRollout, subgroup: int = 0, *, by_token: bool) -> list[Row]:
    """An estimator that works `by_token` finds each step reward where it was earned.

    It sees one row at a time, so a row's last token gets what the other rows earn after its start.
    """
    rows: list[Row] = []
    dues: list[float] = []
    ahead = rollout.total
    for call, step_reward in zip(rollout.calls, rollout.step_rewards, strict=True):
        earlier = reversed(rows) if call.continues is not False else ()
        row = next((row for row in earlier if row.leads_to(call)), None)
        if row is None:
            rows.append(row := Row(call.prompt_ids, subgroup=subgroup))
            dues.append(ahead if by_token else rollout.total)
        row.add(call, step_reward if by_token else 0.0)
        ahead -= step_reward
    for row, due in zip(rows, dues, strict=True):
        row.rewards[-1] += due - sum(row.rewards)
    return rows


def arrange(
    group: Sequence[Trajectory],
    selects: Callable[[Triplet], bool],
    options: GroupOptions,
    *,
    by_token: bool,
) -> tuple[list[list[Row]], dict[str, str | None]]:
    """The rows of each subgroup of each rollout that trains, and every rollout's verdict."""
    whole = ScoredGroup(group, selects, options)
    rows, verdicts = [], whole.dropped
    for subgroup, scored in enumerate(whole.subgroups):
        if not (reason := None if by_token else skip_reason(scored)):
            rows += [rows_of(each, subgroup, by_token=by_token) for each in scored]
        for each in scored:
            verdicts[each.id] = reason and verdicts.get(each.id, reason)
    return rows, verdicts
