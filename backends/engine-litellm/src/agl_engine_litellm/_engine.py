"""The `litellm` engine. It gives text and prices, and no tokens to train on."""

import asyncio
import importlib
import logging
import os
import time
from typing import Any

from pydantic import Field

from agl import UsageError
from agl.plugin import (
    ChatRequest,
    Choice,
    Completion,
    EngineError,
    EngineSpec,
    Options,
    RequestError,
    TransientError,
    retrying,
)

logger = logging.getLogger("agl")
_NO_TOKENS = "hosted models return no `token_ids`: tune the prompt with --algorithm apo"
# LiteLLM takes its own settings as keywords too, so an agent's `api_base` would redirect our key.
_PASSED_ON = {"frequency_penalty", "presence_penalty", "logit_bias", "parallel_tool_calls"}
_PASSED_ON |= {"reasoning_effort", "verbosity", "service_tier", "user", "logprobs", "top_logprobs"}


class LiteLLMOptions(Options):
    endpoint_retries: int = Field(
        default=6,
        ge=0,
        description="Further tries of a call that fails. Three rounds of failed calls in a row "
        "stop the run.",
    )
    max_requests: int = Field(default=16, ge=1, description="Calls in flight.")
    max_retry_wait: float = Field(
        default=120.0, gt=0, description="Stop if the server asks to wait more seconds than this."
    )


class LiteLLMEngine:
    Options = LiteLLMOptions
    conformance = "agl_engine_litellm._conformance"

    def __init__(self, spec: EngineSpec, options: LiteLLMOptions) -> None:
        self._options = options
        self._name = f"the provider of {spec.model}"
        self._target: dict[str, Any] = {"model": spec.model}
        self._key = os.environ.get(spec.key_variable) if spec.endpoint else None
        if spec.endpoint:  # never with a provider's key from the environment
            self._target |= {"api_base": spec.endpoint, "api_key": self._key or "none"}
        self._slots = asyncio.Semaphore(options.max_requests)
        self._not_before = 0.0

    async def start(self) -> None:
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it downloads its prices
        os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")  # and this list
        os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # or it reads any .env file
        self._litellm: Any = await asyncio.to_thread(importlib.import_module, "litellm")
        self._litellm.suppress_debug_info, self._litellm.telemetry = True, False
        model, hosted = self._target["model"], "api_base" not in self._target
        if not hosted and model.partition("/")[0] not in self._litellm.provider_list:
            self._target["custom_llm_provider"] = "openai"
        try:
            provider = self._target.get("custom_llm_provider")
            name, provider, *_ = self._litellm.get_llm_provider(model, provider)
        except self._litellm.BadRequestError:
            raise UsageError(
                f"LiteLLM knows no provider for {model!r}: write provider/model"
            ) from None
        self._takes_seed = "seed" in (
            self._litellm.get_supported_openai_params(name, provider) or ()
        )
        needs = self._litellm.validate_environment(model) if hosted else {}
        if needs.get("missing_keys") and not needs["keys_in_environment"]:
            raise UsageError(f"{model} needs {' and '.join(needs['missing_keys'])} to be set")

    async def close(self) -> None:
        if hasattr(self, "_litellm"):
            await self._litellm.close_litellm_async_clients()

    async def complete(self, request: ChatRequest) -> Completion:
        if request.extra.get("raw_prompt"):
            raise RequestError("the litellm engine answers only chats: use --endpoint for this API")
        reply = await self._call(self._arguments(request))
        if len(reply.choices) != request.n:
            raise EngineError(f"{self._name} sent {len(reply.choices)} choices for n={request.n}")
        choices = list(map(_choice, reply.choices))
        known = {*_PASSED_ON, "max_completion_tokens"}
        ignored = [name for name, value in request.extra.items() if value and name not in known]
        used, cost = reply.usage, reply._hidden_params.get("response_cost")
        counts = (used.prompt_tokens, used.completion_tokens)
        return Completion(
            choices, [], *counts, token_error=_NO_TOKENS, cost=cost or None, ignored=ignored
        )

    def _arguments(self, request: ChatRequest) -> dict[str, Any]:
        optional = {
            "tools": request.tools or None,
            "tool_choice": request.tool_choice if request.tools else None,
            "response_format": request.response_format,
            "n": request.n if request.n > 1 else None,
            "max_tokens": request.max_tokens,
            "stop": request.stop or None,
            "temperature": request.temperature,
            "top_p": None if request.top_p == 1 else request.top_p,  # some take one of the two
            "seed": request.seed % 2**31 if self._takes_seed else None,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        extra = {key: value for key, value in request.extra.items() if key in _PASSED_ON}
        return extra | given | self._target | {"messages": request.messages, "max_retries": 0}

    async def _call(self, arguments: dict[str, Any]) -> Any:
        retries, longest = self._options.endpoint_retries, self._options.max_retry_wait
        try:
            return await retrying(retries=retries, max_retry_wait=longest)(self._try, arguments)
        except TransientError as error:
            raise EngineError(f"{self._name} failed {retries + 1} times ({error})") from None

    async def _try(self, arguments: dict[str, Any]) -> Any:
        async with self._slots:
            while (pause := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                return await self._litellm.acompletion(**arguments)
            except Exception as error:
                failure = TransientError(self._raise_if_permanent(error), _headers(error))
                wait = 0.5 if failure.wait is None else failure.wait
                # The rate limit applies to the API key, so every call waits.
                if (
                    getattr(error, "status_code", None) == 429
                    and wait <= self._options.max_retry_wait
                ):
                    self._not_before = max(self._not_before, time.monotonic() + wait)
                raise failure from None

    def _raise_if_permanent(self, error: Exception) -> str:
        """Raises for an error that no retry would fix. Otherwise returns its message."""
        status, text = getattr(error, "status_code", 500), " ".join(str(error).split())
        text = (text.replace(self._key, "[key]") if self._key else text)[:300]
        if status in (401, 402, 403, 404) or "insufficient_quota" in str(error):
            raise UsageError(f"{self._name} answered {status} ({text}); check the name and the key")
        if isinstance(error, self._litellm.UnsupportedParamsError):
            raise UsageError(f"{self._name} cannot take the call: {text}")
        if status < 500 and status not in (408, 409, 429):
            too_long = isinstance(error, self._litellm.ContextWindowExceededError)
            too_long = too_long or "context_length_exceeded" in str(getattr(error, "body", ""))
            code = (
                "context_length_exceeded"
                if too_long or "context length" in text
                else "invalid_request"
            )
            raise RequestError(f"{self._name} refused the call: {text}", code)
        return text


def _headers(error: Exception) -> Any:
    response = getattr(error, "response", None)
    return getattr(error, "litellm_response_headers", None) or getattr(response, "headers", {})


def _choice(choice: Any) -> Choice:
    fields = choice.message.model_dump(exclude_none=True, exclude={"provider_specific_fields"})
    entries = (choice.model_dump().get("logprobs") or {}).get("content")
    finish = choice.finish_reason or "stop"
    return Choice({"content": None} | fields, finish, logprob_entries=entries)
