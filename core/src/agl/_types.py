"""Plain data that moves between the parts."""

from dataclasses import dataclass, field
from typing import Any, Literal

from agl._templates import as_format_string

Task = dict[str, Any]
Message = dict[str, Any]
Mode = Literal["train", "val", "eval"]
RolloutStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
AttemptStatus = Literal["running", "succeeded", "failed", "expired", "cancelled"]

# The policy's own doing: a retry would only hide it.
EXHAUSTED = ("context_length_exceeded", "call_limit_exceeded")
CRASHED = ("agent_error", "timeout", "process_died")
# Perhaps another task's doing. The next try runs in a process of its own.
SUSPECTED = ("runner_lost", "runner_unfit")
ATTEMPTS = "agl.attempts"
"""A resource, by `max_attempts`: how many of them a rollout's own failures may use."""
AWAITING_REVIEW = "awaiting_review"
ABOUT = "agl.about"
"""The resource that holds a run's name and settings, as JSON, for readers without its folder."""


@dataclass(frozen=True)
class LLM:
    """Where one attempt sends its chat calls."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass(frozen=True)
class PromptTemplate:
    """A prompt with `str.format` placeholders. The braces of a JSON example stay as they are."""

    template: str

    def format(self, /, **values: Any) -> str:
        try:
            return self.template.format(**values)
        except (LookupError, ValueError):
            if (escaped := as_format_string(self.template)) == self.template:
                raise
        return escaped.format(**values)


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
    """What was worked out after it ended, such as its advantages and the parts of its reward."""

    @property
    def exhausted(self) -> bool:
        """Whether the policy used up its calls or its context."""
        return self.reason in EXHAUSTED

    @property
    def emitted(self) -> float:
        """What `emit_reward` adds to its return."""
        return self.notes.get("emitted", 0.0)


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
        costs = [call.attributes.get("cost") for call in self.calls]
        return None if None in costs else sum(filter(None, costs), 0.0)

    def conversation(self) -> list[Message]:
        """All that was said, in order. What a call repeats of the one before it appears once."""
        said: list[Message] = []
        previous: list[tuple[Any, Any]] = []
        for call in self.calls:
            messages = [*call.attributes["messages"], call.attributes["choices"][0]["message"]]
            keys = [(message.get("role"), message.get("content") or "") for message in messages]
            pairs = enumerate(zip(previous, keys[:-1], strict=False))
            shared = min(len(previous), len(keys) - 1)
            said += messages[next((i for i, (a, b) in pairs if a != b), shared) :]
            previous = keys
        return said


@dataclass(frozen=True)
class ChatRequest:
    """A model call. Messages and tools are in OpenAI's chat format."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    response_format: dict[str, Any] | None = None
    n: int = 1
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    seed: int = 0
    conversation: str = ""
    """Calls that share it may repeat each other's replies."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Other fields of the agent's request."""
    agent: str | None = None


@dataclass(frozen=True)
class Choice:
    message: Message
    finish_reason: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    logprob_entries: list[dict[str, Any]] | None = None
    """One for each token, in OpenAI's form, if the request asked for `logprobs`."""
    stop: str | None = None
    """The stop string that ended it."""
    thinking_tokens: int = 0
    unparsed: bool = False
    """Whether it began a tool call that could not be parsed, and so is plain text."""


@dataclass(frozen=True)
class Completion:
    """An engine's answer to a model call."""

    choices: list[Choice]
    prompt_ids: list[int]
    prompt_tokens: int
    completion_tokens: int
    policy_version: int = 0
    schema: dict[str, Any] | None = None
    token_error: str | None = None
    """Why the token ids cannot be trained on."""
    policy: str | None = ""
    """Which of several policies answered. None for the frozen base."""
    cost: float | None = None
    """In dollars."""
    ignored: list[str] = field(default_factory=list)
    """The request's `extra` fields that had no effect. The run warns of each once."""


@dataclass(frozen=True)
class Delta:
    """What a reply has gained while it is written. Its whole thought comes before its words."""

    choice: int
    thought: str
    words: str
    prompt_tokens: int
