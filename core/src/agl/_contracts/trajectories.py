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
    """The part of `step_reward` shared by all of this agent's calls. A return counts it once."""
    images: list[str] = field(default_factory=list, repr=False)
    """The URL of each image in the prompt. The token ids do not identify the image."""
    agent_step_reward: float = 0.0
    """The part of `agent_reward` that came after this call, and before its agent's next."""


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
    """Emitted rewards that belong to no call, by agent name. They are added to the outcome."""
    call_rewards: dict[str, float] = field(default_factory=dict)
    """What was emitted after each call, by its id. A call needs no token ids to have one."""

    @property
    def cost(self) -> float | None:
        """In dollars. None if a call has no price."""
        costs = [call.model_call.get("cost") for call in self.calls]
        return None if None in costs else sum(filter(None, costs), 0.0)

    def conversation(self) -> list[Message]:
        """All that was said, in order. Each reply is there once, as the model wrote it."""
        said: list[Message] = []
        seen: set[_Key] = set()
        previous: list[_Key] = []
        for call in self.calls:
            asked, reply = call.model_call["messages"], call.model_call["choices"][0]["message"]
            keys = list(map(_key, asked))
            said += [asked[index] for index in _new_in(keys, previous, seen)] + [reply]
            previous = [*keys, _key(reply)]
            seen.update(previous)
        return said


_Key = tuple[str, str]


def _key(message: Message) -> _Key:
    return message.get("role", ""), str(message.get("content") or "").strip()


def _new_in(keys: list[_Key], previous: list[_Key], seen: set[_Key]) -> list[int]:
    """The indices of a call's messages that no earlier call has shown.

    The agent may have trimmed, edited or reordered its history since the call before.
    """
    pairs = enumerate(zip(previous, keys, strict=False))
    shared = next((i for i, (a, b) in pairs if a != b), min(len(previous), len(keys)))
    history = max((i + 1 for i, (role, _) in enumerate(keys) if role == "assistant"), default=0)
    # If the conversation continues, each assistant message is an earlier reply, perhaps edited.
    continues = any(key in seen for key in keys if key[0] not in ("system", "developer"))
    last_reply = previous[-1][1] if previous else None

    def is_new(index: int) -> bool:
        role, text = keys[index]
        if role == "assistant" and last_reply is not None and (continues or text in last_reply):
            return False
        return index >= history or keys[index] not in seen

    return list(filter(is_new, range(shared, len(keys))))
