"""A model call and its answer."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

Message = dict[str, Any]

SIMULATED_USER = "simulated-user"
"""A frozen model answers the calls of the agent with this name, and they are never trained."""


@dataclass(frozen=True)
class LLM:
    """Where one attempt sends its chat calls."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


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
    """Calls with the same value may quote each other's replies in their history."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Other fields of the agent's request. With `raw_prompt`, its one message is a text to
    continue, with no chat template."""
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
    """A chunk of a streamed reply. All of `thought` (its reasoning) comes before any `words`."""

    choice: int
    thought: str
    words: str
    prompt_tokens: int


class RecordedChoice(TypedDict):
    """A `Choice`, as it is stored. The first release stored none of the optional keys."""

    message: Message
    finish_reason: str
    token_ids: list[int]
    logprobs: list[float]
    unparsed: NotRequired[bool]


class ModelCall(TypedDict):
    """The attributes of a span whose kind is "model": a request, and its `Completion`."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    temperature: float | None
    template: NotRequired[dict[str, Any]]
    """The request's `extra` fields that its prompt depends on."""
    choices: list[RecordedChoice]
    prompt_ids: list[int]
    prompt_tokens: int
    completion_tokens: int
    policy_version: int
    schema: dict[str, Any] | None
    token_error: str | None
    policy: NotRequired[str | None]
    cost: NotRequired[float | None]
