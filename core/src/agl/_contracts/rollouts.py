"""A rollout, its attempts and its resources, as the store keeps them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agl._contracts.earnings import EXHAUSTED, Earnings, inferred

Task = dict[str, Any]
Mode = Literal["train", "val", "eval"]
RolloutStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
AttemptStatus = Literal["running", "succeeded", "failed", "expired", "cancelled"]

# Failures that another task in the same runner may have caused. The retry gets its own process.
RUNNER_FAILURES = ("runner_lost", "runner_unfit")
ATTEMPTS = "agl.attempts"
"""The resource that holds the retry limits, as JSON: [in general, after a transient failure].
Its version is the rollout's `max_attempts`, which also allows for RUNNER_FAILURES."""
AWAITING_REVIEW = "awaiting_review"
RECORDED = "agl.conversation"
"""The only key in the task of a rollout that `agl host` recorded."""
JUDGE = "agl.judge"
"""The resource that holds the judge's rubric. A rollout that has it needs no reward of its own."""
VERDICTS = "verdicts"
"""The note with a judged rollout's score against each other one, by id: 1, 0.5 or 0."""
REPLY_LENGTH = "reply_length"
"""The note with the number of characters in a judged rollout's replies."""
ABOUT = "agl.about"
"""The resource that holds a run's name and settings, as JSON, for readers without its folder."""


@dataclass(frozen=True)
class Resource:
    """One version of a thing that an algorithm improves."""

    name: str
    kind: Literal["model", "prompt", "setting"]
    value: str
    version: int = 0


@dataclass(frozen=True)
class Sampling:
    """How a rollout's calls are sampled. With no temperature, the agent's own settings hold."""

    temperature: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class Rollout:
    """One run of the agent on one task. It has succeeded exactly when it has a reward."""

    id: str
    run: str
    task: Task
    mode: Mode = "train"
    step: int = 0
    group: int = 0
    sampling: Sampling = Sampling()
    resources: dict[str, int] = field(default_factory=dict)
    """The version of each resource that it uses."""
    timeout: float = 600.0
    max_attempts: int = 3
    status: RolloutStatus = "queued"
    attempt_id: str | None = None
    """The latest attempt: the only one that can count."""
    reward: float | None = None
    reason: str | None = None
    """Why it failed."""
    error: str | None = None
    trained: bool = False
    dropped: str | None = None
    """Why it was left out."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What was worked out after it ended, such as its advantages."""
    stored_earnings: Earnings | None = None
    """None in a store of format 1 or 2. Read `earnings` instead."""

    @property
    def earnings(self) -> Earnings:
        """What it earned, or why it failed. Empty until it has ended."""
        return self.stored_earnings or inferred(self.reward, self.reason, self.notes)

    @property
    def has_ended(self) -> bool:
        """False if it is queued, running or cancelled. Being cancelled is not a failure."""
        return self.reward is not None or self.reason is not None

    @property
    def exhausted(self) -> bool:
        """Whether the policy used up its calls or its context."""
        return self.reason in EXHAUSTED

    @property
    def is_from_use(self) -> bool:
        """Whether `agl host` recorded it, so that it has no task from a dataset."""
        return RECORDED in self.task

    def blended(self) -> "Rollout":
        """A copy whose `reward` is the weighted sum of the `rewards` parts, if it has one."""
        earned = self.earnings
        if earned.parts_error:
            failure = {"reason": earned.reason, "error": earned.parts_error}
            return replace(self, reward=None, stored_earnings=earned, **failure)
        if earned.weighted_parts is not None and self.reward is not None:
            return replace(self, reward=earned.weighted_parts, stored_earnings=earned)
        return self


@dataclass(frozen=True)
class Filter:
    """Selects the rollouts that fit every field that is set."""

    mode: Mode | None = None
    step: int | None = None
    group: int | None = None
    status: RolloutStatus | None = None
    dropped: str | None = None
    text: str | None = None
    """Occurs in the task's JSON, as `json.dumps` escapes it. ASCII letters match in any case."""


@dataclass(frozen=True)
class Attempt:
    """One try at a rollout, held under a lease."""

    id: str
    rollout_id: str
    number: int
    runner: str
    status: AttemptStatus
    lease_ends: float
    reason: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Claim:
    """A live attempt, its rollout, and the key that opens it at the gateway."""

    rollout: Rollout
    attempt: Attempt
    key: str = field(repr=False)


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended: with a reward, or with the reason why it has none."""

    reward: float | None = None
    reason: str | None = None
    error: str | None = None
    retry: bool = False
    earnings: Earnings | None = None
    """The rollout keeps them if this attempt is its last."""
