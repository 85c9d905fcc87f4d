"""Samples replies, and holds them back while the weights change."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

import tinker
from tinker import types

from agl.plugin import RequestError
from agl_engine_tinker._service import Service
from agl_renderer import Prompt, Sampled

Publish = Callable[[], Awaitable[tinker.SamplingClient]]


class Sampler:
    def __init__(self, service: Service, end_ids: Collection[int], publish: Publish) -> None:
        self.version = 0
        self._service = service
        self._end_ids = sorted(end_ids)
        self._publish = publish
        self._client: tinker.SamplingClient | None = None
        self._turn = asyncio.Lock()
        self._calls: set[asyncio.Future[types.SampleResponse]] = set()

    async def sample(self, prompt: Prompt, max_tokens: int) -> list[Sampled]:
        if prompt.schema is not None:
            raise RequestError(
                "Tinker cannot hold a reply to a JSON schema, a grammar or a forced tool call: "
                "leave response_format and tool_choice out and ask in the prompt, or use the "
                "torch or the vllm engine"
            )
        # Shielded, since a call goes on at the server when its agent hangs up. SkyRL would load
        # that call's older weights over those in training.
        calls = asyncio.ensure_future(self._sample(prompt, max_tokens))
        calls.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(calls)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Calls in flight finish first. The next one publishes the weights as they then are."""
        async with self._turn:
            if self._calls:
                await asyncio.wait(self._calls)
            self._client = None
            yield

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def _sample(self, prompt: Prompt, max_tokens: int) -> list[Sampled]:
        request, ids = prompt.request, types.ModelInput.from_ints(prompt.ids)
        calls = []
        async with self._turn:
            client = self._client = self._client or await self._publish()
            version = self.version
            # A call for each reply: how one seed is shared among several is up to the server.
            for index in range(request.n):
                settings = types.SamplingParams(
                    max_tokens=max_tokens,
                    seed=random.Random(f"{request.seed}/{index}").getrandbits(31),
                    stop=self._end_ids,  # it takes ids or strings, so the renderer cuts at strings
                    temperature=1.0 if request.temperature is None else request.temperature,
                    top_p=1.0 if request.top_p is None else max(request.top_p, 1e-9),
                )
                answer = self._service.result("sample", client.sample_async(ids, 1, settings))
                calls.append(call := asyncio.ensure_future(answer))
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
        replies = [reply for answer in await asyncio.gather(*calls) for reply in answer.sequences]
        return [Sampled(list(each.tokens), list(each.logprobs or ()), version) for each in replies]
