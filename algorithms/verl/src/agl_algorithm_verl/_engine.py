"""The run's engine: our renderer, in front of verl's samplers."""

import asyncio
import importlib
from typing import Any

from verl.workers.rollout.llm_server import LLMServerClient

from agl.plugin import ChatRequest, Completion, EngineSpec, RequestError
from agl_algorithm_verl._options import VerlOptions
from agl_renderer import Chat, Prompt, Sampled, structured_outputs


class VerlEngine:
    def __init__(self, spec: EngineSpec, options: VerlOptions) -> None:
        context = options.max_prompt_tokens + options.max_response_tokens
        self.chat = Chat(spec.model, context, spec.pins)
        self.sampler: Any = None
        self._options = options
        self._open = asyncio.Event()
        self._calls: set[asyncio.Future[Any]] = set()

    async def start(self) -> None:
        """verl loads the model, once training begins."""

    async def close(self) -> None:
        pass

    def pins(self) -> dict[str, str]:
        return self.chat.pins

    def resume(self) -> None:
        self._open.set()

    async def pause(self) -> None:
        """Calls in flight finish, and new ones wait."""
        self._open.clear()
        if self._calls:
            await asyncio.wait(self._calls)

    async def complete(self, request: ChatRequest) -> Completion:
        return await self.chat.complete(request, self._sample, self._options.max_response_tokens)

    def count_tokens(self, request: ChatRequest) -> int:
        return self.chat.count_tokens(request)

    async def _sample(self, prompt: Prompt, max_tokens: int) -> list[Sampled]:
        if len(prompt.ids) > (limit := self._options.max_prompt_tokens):
            message = f"the prompt has {len(prompt.ids)} tokens, and max_prompt_tokens is {limit}"
            raise RequestError(message, "context_length_exceeded")
        settings = self._settings(prompt, min(max_tokens, self._options.max_response_tokens))
        while True:
            while not self._open.is_set():
                await self._open.wait()
            # This class's method never continues a reply under newer weights, as its subclass does.
            # The id keeps a rollout on one server.
            call = asyncio.gather(
                *(
                    LLMServerClient.generate(
                        self.sampler,
                        prompt.request.conversation,
                        prompt_ids=prompt.ids,
                        sampling_params=settings | self._seed(prompt.request.seed + index),
                    )
                    for index in range(prompt.request.n)
                )
            )
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            outputs = await call
            versions = {output.extra_fields["global_steps"] for output in outputs}
            if len(versions) == 1 and all(output.stop_reason != "aborted" for output in outputs):
                version = versions.pop() or 0
                return [Sampled(list(o.token_ids), o.log_probs or [], version) for o in outputs]
            await asyncio.sleep(0.5)  # the weights are changing

    def _seed(self, seed: int) -> dict[str, int]:
        """SGLang refuses the key."""
        return (
            {} if self.sampler.config.actor_rollout_ref.rollout.name == "sglang" else {"seed": seed}
        )

    def _settings(self, prompt: Prompt, max_tokens: int) -> dict[str, Any]:
        request, kind = prompt.request, self.sampler.config.actor_rollout_ref.rollout.name
        settings = {
            "max_tokens": max_tokens,
            "temperature": 1.0 if request.temperature is None else request.temperature,
            "top_p": 1.0 if request.top_p is None else max(request.top_p, 1e-9),
            "top_k": -1,
            "repetition_penalty": 1.0,
            "stop_token_ids": sorted(self.chat.end_ids),
            "logprobs": True,
        }
        if prompt.schema is None:
            return settings
        if kind != "vllm":
            raise RequestError(f"verl's {kind} sampler cannot hold a reply to a JSON schema")
        constraint = importlib.import_module("vllm.sampling_params").StructuredOutputsParams
        return settings | {"structured_outputs": constraint(**structured_outputs(prompt.schema))}
