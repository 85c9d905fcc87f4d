"""Applies the run's settings to a request, and makes every engine's answer fit the request."""

import dataclasses
import re
from typing import Any

from agl._contracts.chat import ChatRequest, Choice, Completion
from agl._gateway.options import CallOptions

# These change the distribution in ways that the trainer cannot replay.
_PROCESSORS = {"frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"}
_PROCESSORS |= {"top_k", "min_p", "min_tokens", "bad_words", "allowed_token_ids", "use_beam_search"}
_CALL_MARKS = r"<\|?tool_call\|?>|\[TOOL_CALLS\]|<function=|<\|python_tag\|>|to=functions\."


def with_settings(
    request: ChatRequest, options: CallOptions, defaults: dict[str, Any]
) -> ChatRequest:
    """The lower `max_tokens` wins. The request's reasoning settings override the run's."""
    cap = min(filter(None, (request.max_tokens, options.max_tokens)), default=None)
    extra = defaults | request.extra
    if "max_completion_tokens" in extra:  # the agent used this name for the cap
        extra["max_completion_tokens"] = cap
    if usual := defaults.get("chat_template_kwargs"):
        if "reasoning_effort" in request.extra:
            usual = {key: value for key, value in usual.items() if key != "enable_thinking"}
        extra["chat_template_kwargs"] = usual | request.extra.get("chat_template_kwargs", {})
    return dataclasses.replace(request, max_tokens=cap, extra=extra)


def at_temperature(request: ChatRequest, temperature: float) -> tuple[ChatRequest, list[str]]:
    """The request with the run's sampling settings, and the agent's fields that they override."""
    own = [name for name in sorted(_PROCESSORS) if request.extra.get(name)]
    own += ["temperature"] * (request.temperature not in (None, temperature))
    own += ["top_p"] * (request.top_p not in (None, 1))
    extra = {key: value for key, value in request.extra.items() if key not in _PROCESSORS}
    return dataclasses.replace(request, temperature=temperature, top_p=1.0, extra=extra), own


def normalize(completion: Completion, request: ChatRequest) -> Completion:
    if not (request.tools or request.extra.get("logprobs")):
        return completion
    choices = [_normalize(choice, request) for choice in completion.choices]
    lacking = request.extra.get("logprobs") and choices[0].logprob_entries is None
    ignored = [*completion.ignored, "logprobs"] if lacking else completion.ignored
    return dataclasses.replace(completion, choices=choices, ignored=ignored)


def _normalize(choice: Choice, request: ChatRequest) -> Choice:
    message, entries = choice.message, choice.logprob_entries
    calls = message.get("tool_calls") or []
    if request.extra.get("parallel_tool_calls") is False and calls[1:]:
        message = message | {"tool_calls": calls[:1]}
    if request.extra.get("logprobs") and entries is None and choice.logprobs:
        # The engine has no tokenizer. vLLM names tokens in this way too.
        entries = [
            {"token": f"token_id:{id}", "logprob": logprob, "bytes": [], "top_logprobs": []}
            for id, logprob in zip(choice.token_ids, choice.logprobs, strict=False)
        ]
    unparsed = choice.unparsed or (not calls and _tries_a_call(message.get("content"), request))
    return dataclasses.replace(choice, message=message, logprob_entries=entries, unparsed=unparsed)


def _tries_a_call(content: Any, request: ChatRequest) -> bool:
    """Whether the text looks like a tool call in any format, which the server did not parse."""
    if not request.tools or request.tool_choice == "none":
        return False
    names = "|".join(re.escape(tool["function"]["name"]) for tool in request.tools)
    return bool(re.search(rf'{_CALL_MARKS}|\{{\s*"name":\s*"(?:{names})"', str(content)))
