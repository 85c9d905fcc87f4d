"""The `endpoint` engine: any OpenAI-compatible server, asked for token ids as vLLM gives them."""

import dataclasses
import json
import os
import re
from typing import Any

import aiohttp
from pydantic import Field

from agl._contracts import options
from agl._contracts.chat import ChatRequest, Choice, Completion
from agl._contracts.engine import EngineSpec
from agl._contracts.errors import EngineError, RequestError, UsageError, describe
from agl._contracts.retries import TransientError, retrying
from agl._storage.opening import http_url

_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
# What the run adds to the agent's request. A strict server, or a reasoning model, may refuse any.
_OPTIONAL = ("return_token_ids", "logprobs", "max_tokens", "temperature", "top_p", "seed")


class EndpointOptions(options.Options):
    endpoint_retries: int = Field(
        default=3,
        ge=0,
        description="Further tries of a call that fails. Three rounds of failed calls in a row "
        "stop the run.",
    )
    endpoint_timeout: float = Field(
        default=900.0, gt=0, description="Seconds of the server's silence before a call fails."
    )
    max_retry_wait: float = Field(
        default=120.0, gt=0, description="Stop if the server asks to wait more seconds than this."
    )


class EndpointEngine:
    Options = EndpointOptions

    def __init__(self, spec: EngineSpec, options: EndpointOptions) -> None:
        if not (url := http_url(spec.endpoint or "")):
            raise UsageError("--endpoint must be a URL, such as http://localhost:8000/v1")
        if url.password:
            raise UsageError("--endpoint holds a password: put the key in AGL_ENDPOINT_KEY instead")
        self._name = f"the model server at {url.scheme}://{url.netloc}"
        path = url.path.rstrip("/") or "/v1"
        self._url = url._replace(path=f"{path}/chat/completions").geturl()
        self._raw_url = url._replace(path=f"{path}/completions").geturl()
        self._model = spec.model
        self._options = options
        self._key, self._key_variable = os.environ.get(spec.key_variable), spec.key_variable
        self._refused: set[str] = set()
        self._session: aiohttp.ClientSession | None = None

    async def start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(
                sock_connect=10, sock_read=self._options.endpoint_timeout
            ),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def complete(self, request: ChatRequest) -> Completion:
        refused = set(self._refused)
        while True:
            body = self._body(request, refused)
            status, text = await self._post(body)
            sent = (name for name in _OPTIONAL if name in body and name not in refused)
            named = [name for name in sent if status in (400, 403, 422) and _mentions(text, name)]
            if not named:
                break
            refused.add(named[0])
        if status in (401, 403, 404):
            fix = f"check --endpoint, --model and the key in {self._key_variable}"
            raise UsageError(f"{self._name} answered {status} ({self._excerpt(text)}); {fix}")
        if status >= 400:
            code = "context_length_exceeded" if _TOO_LONG.search(text) else "invalid_request"
            raise RequestError(f"{self._name} refused the call: {self._excerpt(text)}", code)
        self._refused |= refused  # the call worked without them, so they were the cause
        ignored = [name for name in ("temperature", "top_p") if name in refused]
        try:
            reply = json.loads(text)
            completion = self._completion(reply if "messages" in body else _as_chat(reply), request)
            return dataclasses.replace(completion, ignored=ignored) if ignored else completion
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"{self._name} sent no chat completion: {self._excerpt(text)}"
            raise EngineError(message) from None

    def _body(self, request: ChatRequest, refused: set[str]) -> dict[str, Any]:
        renamed = "max_tokens" in refused or "max_completion_tokens" in request.extra
        optional = {
            "tools": request.tools or None,
            "tool_choice": request.tool_choice if request.tools else None,
            "response_format": request.response_format,
            "n": request.n if request.n > 1 else None,
            "max_completion_tokens" if renamed else "max_tokens": request.max_tokens,
            "stop": request.stop or None,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            "return_token_ids": True,
            "logprobs": True,
        }
        given = {k: v for k, v in optional.items() if v is not None and k not in refused}
        body = request.extra | {"model": self._model, "messages": request.messages} | given
        if body.pop("raw_prompt", False):
            body["prompt"] = body.pop("messages")[0]["content"]
            body |= {"logprobs": 1} if "logprobs" in body else {}
            body.setdefault("max_tokens", 512)  # a server's own default is 16
        return body

    async def _post(self, body: dict[str, Any]) -> tuple[int, str]:
        retries, longest = self._options.endpoint_retries, self._options.max_retry_wait
        try:
            return await retrying(retries=retries, max_retry_wait=longest)(self._post_once, body)
        except TransientError as error:
            raise EngineError(
                f"{self._name} failed {retries + 1} times ({error}); is it up?"
            ) from None

    async def _post_once(self, body: dict[str, Any]) -> tuple[int, str]:
        assert self._session
        url = self._url if "messages" in body else self._raw_url
        try:
            async with self._session.post(url, data=json.dumps(body)) as response:
                text = await response.text("utf-8", errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(self._excerpt(describe(error))) from None
        if response.status >= 500 or response.status in (408, 429):
            raise TransientError(f"HTTP {response.status}: {self._excerpt(text)}", response.headers)
        return response.status, text

    def _excerpt(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    def _completion(self, reply: dict[str, Any], request: ChatRequest) -> Completion:
        choices, n = [_choice(each, request) for each in reply["choices"]], request.n
        if len(choices) != n:
            raise EngineError(f"{self._name} sent {len(choices)} choices for n={n}")
        prompt_ids, usage = reply.get("prompt_token_ids") or [], reply.get("usage") or {}
        prompt_tokens = usage.get("prompt_tokens") or len(prompt_ids)
        sampled = sum(len(choice.token_ids) for choice in choices)
        generated = usage.get("completion_tokens") or sampled
        if not all(choice.token_ids for choice in choices):
            problem = "no `token_ids`"
        elif not prompt_ids:
            problem = "no `prompt_token_ids`"
        elif sampled < generated:
            problem = "fewer `token_ids` than it generated"
        elif len(prompt_ids) < prompt_tokens:
            problem = "fewer `prompt_token_ids` than it read"
        elif any(len(choice.logprobs) != len(choice.token_ids) for choice in choices):
            problem = "`logprobs` that do not pair up with its `token_ids`"
        else:
            return Completion(choices, prompt_ids, prompt_tokens, generated)
        error = f"{self._name} returned {problem}; it must honour `return_token_ids`, as vLLM does"
        return Completion(choices, prompt_ids, prompt_tokens, generated, token_error=error)


def _choice(choice: dict[str, Any], request: ChatRequest) -> Choice:
    message, entries = {**choice["message"]}, (choice.get("logprobs") or {}).get("content") or []
    if thought := message.pop("reasoning", None):  # vLLM's newer name
        message["reasoning_content"] = thought
    stop = choice.get("stop_reason")
    return Choice(
        message=message,
        finish_reason=choice.get("finish_reason") or "stop",
        token_ids=choice.get("token_ids") or [],
        logprobs=[entry["logprob"] for entry in entries],
        logprob_entries=entries if entries and request.extra.get("logprobs") else None,
        stop=stop if stop in request.stop else None,
    )


def _mentions(error: str, name: str) -> bool:
    """Whether an error names this field, other than in an echo of the request."""
    return bool(re.search(rf"""\b{name}\b(?!\\*["']?\s*[:=]\s*(?:[Tt]rue|[\d.]))""", error))


def _as_chat(reply: dict[str, Any]) -> dict[str, Any]:
    """A reply of /completions in the shape of a chat completion."""
    for choice in reply["choices"]:
        given = choice.get("logprobs") or {}
        pairs = zip(given.get("tokens") or (), given.get("token_logprobs") or (), strict=True)
        entries = [{"token": token, "logprob": logprob} for token, logprob in pairs]
        choice["logprobs"] = {"content": given.get("content") or entries}
        choice["message"] = {"role": "assistant", "content": choice["text"]}
    return {"prompt_token_ids": reply["choices"][0].get("prompt_token_ids")} | reply
