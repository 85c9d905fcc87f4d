"""The `Sampler` protocol on a Tinker server."""

import asyncio
import random

import tinker
from tinker import types

from agl import UsageError
from agl.plugin import RequestError, Sample, TokenRequest, Weights
from agl_engine_tinker._model import RemoteModel


class TinkerSampler:
    def __init__(self, model: RemoteModel, learner: Weights) -> None:
        """`learner` is the one that trains `model`."""
        self._model, self._learner = model, learner

    async def start(self) -> None:
        await self._model.open(self)

    async def close(self) -> None:
        for call in self._model.calls:
            call.cancel()
        await asyncio.gather(*self._model.calls, return_exceptions=True)
        self._model.close(self)

    async def sample(self, request: TokenRequest) -> list[Sample]:
        if request.schema is not None:
            raise RequestError(
                "Tinker cannot hold a reply to a JSON schema, a grammar or a forced tool call: "
                "leave response_format and tool_choice out and ask in the prompt, or use the "
                "torch or the vllm engine"
            )
        if request.images:
            raise RequestError("the tinker engine takes only text", "unsupported_content")
        # Shielded, since the server finishes a call whose agent has hung up. The next step must
        # wait for it, or SkyRL would load that call's older weights over those in training.
        calls = asyncio.ensure_future(self._sample(request))
        calls.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(calls)

    async def load(self, weights: Weights) -> None:
        """Nothing to send: the next call asks the server for the learner's current weights."""
        if weights is not self._learner:
            raise UsageError(
                f"Tinker takes no uploads, so it cannot load the weights of "
                f"{type(weights).__name__}: pair that with another sampler"
            )

    async def _sample(self, request: TokenRequest) -> list[Sample]:
        model, ids, calls = self._model, types.ModelInput.from_ints(request.prompt_ids), []
        async with model.lock:
            client = model.sampling_client = model.sampling_client or await self._new_client()
            version = model.version
            # One call for each reply: servers differ in how they share a seed among several.
            for index in range(request.n):
                settings = types.SamplingParams(
                    max_tokens=request.max_tokens,
                    seed=random.Random(f"{request.seed}/{index}").getrandbits(31),
                    stop=sorted(request.stop_ids),  # ids or strings, and not both
                    temperature=request.temperature,
                    top_p=max(request.top_p, 1e-9),
                )
                answer = model.service.result("sample", client.sample_async(ids, 1, settings))
                calls.append(call := asyncio.ensure_future(answer))
                model.calls.add(call)
                call.add_done_callback(model.calls.discard)
        replies = [reply for answer in await asyncio.gather(*calls) for reply in answer.sequences]
        return [Sample(list(each.tokens), list(each.logprobs or ()), version) for each in replies]

    async def _new_client(self) -> tinker.SamplingClient:
        model, base = self._model, self._model.chat.base
        if model.adapter:
            return await model.adapter.sampling_client()
        call = model.service.client.create_sampling_client_async(base_model=base)
        return await model.service.result(f"serve {base}", call)
