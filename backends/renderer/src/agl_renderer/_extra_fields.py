"""Which of a request's `extra` fields are applied, refused or ignored when AGL samples."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from agl.plugin import ChatRequest, RequestError
from agl_renderer import _images, _messages

CONSTRAINTS = ("json", "choice", "regex")
_HONOURED = {"chat_template_kwargs", "reasoning_effort", "logprobs", "max_completion_tokens"}
_HONOURED |= {
    "raw_prompt",
    "parallel_tool_calls",
    "structured_outputs",
    *(f"guided_{c}" for c in CONSTRAINTS),
}
# Ignoring one of these would change the question, so each is refused, with its remedy.
_REFUSED = {
    "audio": "the model writes only text",
    "chat_template": "put the template in the model's folder",
    "continue_final_message": "end the messages with a user's turn",
    "documents": "put them in a message",
    "guided_grammar": "use a JSON schema, a regex or a choice",
    "web_search_options": "give the model a tool that searches",
}
_DEFAULTS = {"modalities": ["text"], "repetition_penalty": 1, "length_penalty": 1, "top_k": -1}
_ON_BY_DEFAULT = ("add_generation_prompt", "skip_special_tokens", "include_reasoning")
_ARGUMENTS = inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters


def check(request: ChatRequest) -> None:
    for name, fix in _REFUSED.items():
        if request.extra.get(name):
            raise RequestError(f"`{name}` cannot be honoured: {fix}", "unsupported_parameter")


def template_variables(extra: Mapping[str, Any]) -> dict[str, Any]:
    given = extra.get("chat_template_kwargs") or {}
    if taken := sorted(given.keys() & {"messages", *_ARGUMENTS}):
        raise RequestError(f"chat_template_kwargs cannot set `{taken[0]}`")
    if not (effort := extra.get("reasoning_effort")):
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given


def constraint(request: ChatRequest) -> tuple[str, Any] | None:
    """vLLM's ways to constrain a reply: (one of CONSTRAINTS, its value)."""
    wanted = {kind: request.extra.get(f"guided_{kind}") for kind in CONSTRAINTS}
    wanted |= request.extra.get("structured_outputs") or {}
    given = [(kind, value) for kind, value in wanted.items() if value]
    if len(given) > 1 or any(kind not in CONSTRAINTS for kind, _ in given):
        raise RequestError(f"`structured_outputs` takes just one of {', '.join(CONSTRAINTS)}")
    return given[0] if given else None


def ignored(request: ChatRequest, template: str, *, is_constrained: bool) -> list[str]:
    names = [
        name
        for name, value in request.extra.items()
        if name not in _HONOURED
        and (value is False if name in _ON_BY_DEFAULT else value and value != _DEFAULTS.get(name))
    ]
    variables = request.extra.get("chat_template_kwargs") or ()
    names += [f"chat_template_kwargs.{key}" for key in variables if key not in template]
    has_switch = "reasoning_effort" in template or "enable_thinking" in template
    if request.extra.get("reasoning_effort") and not has_switch:
        names.append("reasoning_effort")
    if not is_constrained and any(tool["function"].get("strict") for tool in request.tools):
        names.append("tools.strict")
    if any(image.get("detail", "auto") != "auto" for image in _images.images_in(request.messages)):
        names.append("image_url.detail")
    others = {key for each in request.messages for key in each.keys() - _messages.KEYS if each[key]}
    return names + [f"messages.{key}" for key in sorted(others)]
