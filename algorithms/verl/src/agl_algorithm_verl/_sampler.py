"""verl's inference servers, as a sampler."""

import asyncio
import importlib
from typing import Any

from verl.workers.rollout.llm_server import LLMServerClient

from agl.plugin import RequestError, Sample, Sampler, TokenRequest, Weights
from agl_algorithm_verl._cluster import Cluster, as_agl_error
from agl_algorithm_verl._options import VerlOptions
from agl_renderer import structured_outputs


class VerlSampler(Sampler):
    """verl starts its servers once training begins, and sends them each version itself."""

    def __init__(self, trainer: Cluster, options: VerlOptions) -> None:
        self._trainer = trainer
        self._client: Any = None
        self._options = options
        self._open = asyncio.Event()
        self._calls: set[asyncio.Future[Any]] = set()

    async def load(self, weights: Weights) -> None:
        """Only verl's own trainer can send them weights."""
        await self._trainer.call("send_weights")
        self._open.set()

    def connect(self, client: Any) -> None:
        self._client = client
        self._open.set()

    async def pause(self) -> None:
        """Calls in flight finish, and new ones wait."""
        self._open.clear()
        if self._calls:
            await asyncio.wait(self._calls)

    async def close(self) -> None:
        """verl's trainer ends its servers."""

    async def sample(self, request: TokenRequest) -> list[Sample]:
        if (length := len(request.prompt_ids)) > (limit := self._options.max_prompt_tokens):
            message = f"the prompt has {length} tokens, and max_prompt_tokens is {limit}"
            raise RequestError(message, "context_length_exceeded")
        while True:
            while not self._open.is_set():
                await self._open.wait()
            # The base class's method: a subclass would continue a reply under newer weights.
            call = asyncio.gather(
                *(
                    LLMServerClient.generate(
                        self._client,
                        request.conversation,  # which keeps a rollout on one server
                        prompt_ids=request.prompt_ids,
                        sampling_params=self._sampling_params(request, index),
                    )
                    for index in range(request.n)
                )
            )
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            with as_agl_error():
                outputs = await call
            versions = {output.extra_fields["global_steps"] for output in outputs}
            if len(versions) == 1 and all(output.stop_reason != "aborted" for output in outputs):
                version = versions.pop() or 0
                return [Sample(list(o.token_ids), o.log_probs or [], version) for o in outputs]
            await asyncio.sleep(0.5)  # the weights are changing

    def _sampling_params(self, request: TokenRequest, index: int) -> dict[str, Any]:
        kind = self._client.config.actor_rollout_ref.rollout.name
        params = {
            "max_tokens": min(request.max_tokens, self._options.max_response_tokens),
            "temperature": request.temperature,
            "top_p": max(request.top_p, 1e-9),
            "top_k": -1,
            "repetition_penalty": 1.0,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": True,
        }
        if kind != "sglang":  # which refuses the key
            params["seed"] = request.seed + index
        if request.schema is None:
            return params
        if kind != "vllm":
            raise RequestError(f"verl's {kind} sampler cannot hold a reply to a JSON schema")
        constraint = importlib.import_module("vllm.sampling_params").StructuredOutputsParams
        return params | {"structured_outputs": constraint(**structured_outputs(request.schema))}
