"""What an attempt did: its spans, and the triplets that are read from them."""

from dataclasses import dataclass, field
from typing import Any, cast

from agl._contracts.chat import Message, ModelCall
from agl._contracts.rollouts import Rollout


@dataclass(frozen=True)
class Span:
    """An OpenTelemetry span of an attempt. Times are Unix seconds."""

    id: str
    attempt_id: str
    name: str
    kind: str
    start: float
    end: float
    parent_id: str | None = None
    agent: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def model_call(self) -> ModelCall:
        """Its attributes, if its kind is "model"."""
        return cast(ModelCall, self.attributes)


@dataclass(frozen=True)
class Triplet:
    """One sampled reply, exactly as the engine produced it, and what it earned."""

    prompt_ids: list[int]
    response_ids: list[int]
    reward: float | None = None
    """The rollout's reward plus `step_reward`."""
    logprobs: list[float] = field(default_factory=list)
    rollout_id: str = ""
    agent: str | None = None
    policy_version: int = 0
    step_reward: float = 0.0
    temperature: float = 1.0
    schema: dict[str, Any] | None = None
    """The JSON schema that constrained sampling. It is part of the distribution."""
    truncated: bool = False
    continues: bool | None = None
    """Whether the prompt extends an earlier call token for token. None on a first turn."""
    call_id: str = ""
    policy: str | None = ""
    """Which of the engine's policies sampled it. None for the frozen base."""
    agent_reward: float = 0.0
    """The part of `step_reward` that all its agent's calls show. A return counts it once."""
    images: list[str] = field(default_factory=list, repr=False)
    """The URL of each image in the prompt's messages. Its tokens do not tell which it is."""


@dataclass(frozen=True)
class Trajectory:
    """An ended rollout and the calls of the attempt that counts."""

    rollout: Rollout
    triplets: list[Triplet]
    token_errors: list[str] = field(default_factory=list)
    """One for each reply that came without usable token ids, and so has no triplet."""
    spans: list[Span] = field(default_factory=list)
    calls: list[Span] = field(default_factory=list)
    """The spans of the replies that the agent received, in order."""
    unplaced: dict[str | None, float] = field(default_factory=dict)
    """Rewards that no call could take, by the agent named. They count with the outcome."""

    @property
    def cost(self) -> float | None:
        """In dollars. None if a call has no price."""
        costs = [call.model_call.get("cost") for call in self.calls]
        return None if None in costs else sum(filter(None, costs), 0.0)

    def conversation(self) -> list[Message]:
        """All that was said, in order. What a call repeats of the one before it appears once."""
        said: list[Message] = []
        previous: list[tuple[Any, Any]] = []
        for call in self.calls:
            messages = [*call.model_call["messages"], call.model_call["choices"][0]["message"]]
            keys = [(message.get("role"), message.get("content") or "") for message in messages]
            pairs = enumerate(zip(previous, keys[:-1], strict=False))
            shared = min(len(previous), len(keys) - 1)
            said += messages[next((i for i, (a, b) in pairs if a != b), shared) :]
            previous = keys
        return said
