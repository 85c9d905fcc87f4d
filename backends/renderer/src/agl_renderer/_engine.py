"""Makes an engine of a sampler and a learner: it renders, samples, and parses the replies."""

import asyncio
from collections.abc import Callable

from agl.plugin import (
    ChatRequest,
    Completion,
    Delta,
    EngineError,
    EngineSpec,
    Learner,
    Message,
    Sampler,
    TokenRequest,
    Triplet,
)
from agl_renderer._chat import Chat
from agl_renderer._images import urls_in
from agl_renderer._renderer import Prompt

OnDelta = Callable[[Delta], None]
OnToken = Callable[[list[int]], bool]


class SamplingEngine:
    """An engine with only a sampler, for a model that something else trains."""

    def __init__(self, chat: Chat, sampler: Sampler) -> None:
        self.chat, self.sampler = chat, sampler

    async def start(self) -> None:
        await self.sampler.start()

    async def close(self) -> None:
        await self.sampler.close()

    def policy_of(self, agent: str | None) -> str | None:
        """Which adapter answers that agent. An engine with several overrides it."""
        return ""

    def default_max_tokens(self, prompt: Prompt) -> int:
        return 8192 if prompt.may_think else 512

    async def complete(self, request: ChatRequest) -> Completion:
        return await self.stream(request, None)

    async def stream(self, request: ChatRequest, on_delta: OnDelta | None) -> Completion:
        renderer = self.chat.renderer
        if vision := renderer.vision:
            for url in dict.fromkeys(urls_in(request.messages)):
                await asyncio.to_thread(vision.expansion, url)  # slow, and cached for `render`
        prompt = renderer.render(request)
        asked = self._token_request(prompt, on_delta)
        samples = await self.sampler.sample(asked)
        if len(samples) != request.n:
            raise EngineError(f"the sampler gave {len(samples)} replies for n={request.n}")
        choices = []
        for sample in samples:
            if not sample.ids or len(sample.logprobs) != len(sample.ids):
                raise EngineError(
                    f"the sampler gave {len(sample.ids)} `token_ids` and {len(sample.logprobs)} "
                    "`logprobs`; training needs one of each for every token"
                )
            end = renderer.length_until_stop(prompt, sample.ids)
            choices.append(renderer.parse(prompt, sample.ids[:end], sample.logprobs[:end]))
        return Completion(
            choices,
            prompt.ids,
            len(prompt.ids),
            sum(len(choice.token_ids) for choice in choices),
            min(sample.version for sample in samples),
            prompt.schema,
            policy=asked.policy,
            ignored=renderer.ignored(prompt),
        )

    def encode(self, request: ChatRequest, reply: Message) -> Triplet:
        prompt_ids, ids = self.chat.renderer.encode(request, reply)
        self.chat.room(len(prompt_ids) + len(ids) - 1)
        policy, images = self.policy_of(request.agent), urls_in(request.messages)
        return Triplet(prompt_ids, ids, agent=request.agent, policy=policy, images=images)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self.chat.renderer.render(request).ids)

    def decode(self, ids: list[int]) -> str:
        return self.chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def pins(self) -> dict[str, str]:
        return self.chat.pins

    def _token_request(self, prompt: Prompt, on_delta: OnDelta | None) -> TokenRequest:
        request, room = prompt.request, self.chat.room(len(prompt.ids))
        callbacks = [self._on_token(prompt, index, on_delta) for index in range(request.n)]
        return TokenRequest(
            prompt.ids,
            min(request.max_tokens or self.default_max_tokens(prompt), room),
            stop_ids=self.chat.end_ids,
            n=request.n,
            temperature=1.0 if request.temperature is None else request.temperature,
            top_p=1.0 if request.top_p is None else request.top_p,
            seed=request.seed,
            schema=prompt.schema,
            images=prompt.images,
            policy=self.policy_of(request.agent),
            conversation=request.conversation,
            # A server would stop inside a thought too, where stop strings do not count.
            stop=[] if prompt.may_think else request.stop,
            on_token=lambda index, ids: callbacks[index](ids),
        )

    def _on_token(self, prompt: Prompt, index: int, on_delta: OnDelta | None) -> OnToken:
        has_stopped = self.chat.renderer.stop_checker(prompt)
        if not on_delta:
            return has_stopped
        loop, stream_parser = asyncio.get_running_loop(), self.chat.renderer.stream_parser(prompt)

        def send(token: int) -> None:
            if any(gained := stream_parser.add(token)):
                on_delta(Delta(index, *gained, len(prompt.ids)))

        def on_token(ids: list[int]) -> bool:
            if not (stopped := has_stopped(ids)):
                loop.call_soon_threadsafe(send, ids[-1])
            return stopped

        return on_token


class PairedEngine(SamplingEngine):
    """A trainable engine. Its learner starts only if the spec is for training."""

    def __init__(self, spec: EngineSpec, chat: Chat, sampler: Sampler, learner: Learner) -> None:
        super().__init__(chat, sampler)
        self.spec, self.learner = spec, learner

    async def start(self) -> None:
        # The sampler first: a server that shares the GPU measures the memory that is free.
        await self.sampler.start()
        if self.spec.training:
            await self.learner.start()
            await self.sampler.load(self.learner)

    async def close(self) -> None:
        try:
            await self.learner.close()
        finally:
            await self.sampler.close()
