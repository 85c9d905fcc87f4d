"""OpenAI's completions API: the model continues a text, with no chat template around it."""

from typing import Annotated

from pydantic import Field

from agl._contracts.chat import ChatRequest, Choice, Completion
from agl._gateway import chat
from agl._gateway.api import FindCall, Json, ParsedRequest, parse_body, reject_unsupported

error = chat.error

_UNSUPPORTED = {
    "suffix": "write the model's own fill-in-the-middle tokens in `prompt`",
    "echo": "only the reply's tokens are returned",
}
_Text = Annotated[str, Field(min_length=1)]


class CompletionsBody(chat.SamplingFields):
    """OpenAI's completions, of one text."""

    prompt: _Text | Annotated[list[_Text], Field(min_length=1, max_length=1)]
    logprobs: int | None = None


async def parse(raw: bytes, find_call: FindCall) -> ParsedRequest:
    body, fields = parse_body(CompletionsBody, raw)
    reject_unsupported(fields, _UNSUPPORTED)
    prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
    extra = (body.model_extra or {}) | {"raw_prompt": True}
    if body.logprobs is not None:
        extra["logprobs"] = True
    request = ChatRequest([{"role": "user", "content": prompt}], extra=extra)
    return body.parsed(request, fields)


def reply(parsed: ParsedRequest, completion: Completion, call_id: str) -> Json:
    return chat.reply(parsed, completion, call_id) | {
        "id": f"cmpl-{call_id}",
        "object": "text_completion",
        "choices": [_choice(index, each) for index, each in enumerate(completion.choices)],
    }


def _choice(index: int, choice: Choice) -> Json:
    entries = choice.logprob_entries
    logprobs = entries and {
        "tokens": [each["token"] for each in entries],
        "token_logprobs": [each["logprob"] for each in entries],
    }
    return {
        "index": index,
        "text": choice.message.get("content") or "",
        "finish_reason": choice.finish_reason,
        "logprobs": logprobs or None,
    }
