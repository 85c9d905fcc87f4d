"""The `endpoint` engine: any OpenAI-compatible server, asked for token ids as vLLM gives them."""

import asyncio
import os
import re
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic import Field

from agl import _fastjson, _options
from agl._errors import EngineError, RequestError, UsageError, describe
from agl._interfaces import EngineSpec
from agl._types import ChatRequest, Choice, Completion

_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)


class EndpointOptions(_options.Options):
    endpoint_retries: int = Field(default=3, ge=0)


class EndpointEngine:
    Options = EndpointOptions

    def __init__(self, spec: EngineSpec, options: EndpointOptions) -> None:
        try:
            url = urlsplit(spec.endpoint or "")
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            url, valid = None, False
        if not (url and valid):
            raise UsageError("--endpoint must be a URL, such as http://localhost:8000/v1")
        if url.password:
            raise UsageError("--endpoint holds a password: put the key in AGL_ENDPOINT_KEY instead")
        self._name = f"the model server at {url.scheme}://{url.netloc}"
        path = url.path.rstrip("/") or "/v1"
        self._url = url._replace(path=f"{path}/chat/completions").geturl()
        self._model = spec.model
        self._retries = options.endpoint_retries
        self._key = os.environ.get("AGL_ENDPOINT_KEY")
        # What we add to the agent's request. A strict server may refuse any of it.
        self._asks = {"return_token_ids": True, "logprobs": True}
        self._session: aiohttp.ClientSession | None = None

    async def start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(
                sock_connect=10
            ),  # the rollout's time-out bounds the rest
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def complete(self, request: ChatRequest) -> Completion:
        body = self._body(request)
        while True:
            asks = dict(self._asks)
            status, text = await self._post(body | asks)
            refused = [name for name in asks if status in (400, 422) and name in text]
            if not refused:
                break
            self._asks.pop(refused[0], None)
        if status in (401, 403, 404):
            fix = "check --endpoint, --model and the key in AGL_ENDPOINT_KEY"
            raise UsageError(f"{self._name} answered {status} ({self._excerpt(text)}); {fix}")
        if status >= 400:
            code = "context_length_exceeded" if _TOO_LONG.search(text) else "invalid_request"
            raise RequestError(f"{self._name} refused the call: {self._excerpt(text)}", code)
        try:
            return self._completion(_fastjson.loads(text), request.n)
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"{self._name} sent no chat completion: {self._excerpt(text)}"
            raise EngineError(message) from None

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        optional = {
            "tools": request.tools or None,
            "tool_choice": request.tool_choice if request.tools else None,
            "response_format": request.response_format,
            "n": request.n if request.n > 1 else None,
            "max_tokens": request.max_tokens,
            "stop": request.stop or None,
            "temperature": request.temperature,
            "top_p": request.top_p,
        }
        body = {"model": self._model, "messages": request.messages, "seed": request.seed}
        return request.extra | body | {k: v for k, v in optional.items() if v is not None}

    async def _post(self, body: dict[str, Any]) -> tuple[int, str]:
        assert self._session
        problem = ""
        for tries in range(self._retries + 1):
            if tries:
                await asyncio.sleep(0.25 * 2**tries)
            try:
                async with self._session.post(self._url, data=_fastjson.dumps(body)) as response:
                    text = (await response.read()).decode(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = self._excerpt(describe(error))
                continue
            if response.status < 500 and response.status not in (408, 429):
                return response.status, text
            problem = f"HTTP {response.status}: {self._excerpt(text)}"
        raise EngineError(f"{self._name} failed {self._retries + 1} times ({problem}); is it up?")

    def _excerpt(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    def _completion(self, reply: dict[str, Any], n: int) -> Completion:
        choices = [
            Choice(
                message={**choice["message"]},
                finish_reason=choice.get("finish_reason") or "stop",
                token_ids=choice.get("token_ids") or [],
                logprobs=[
                    t["logprob"] for t in (choice.get("logprobs") or {}).get("content") or []
                ],
            )
            for choice in reply["choices"]
        ]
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
