"""All that an engine does around its sampler: read the model's files, render, and parse."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl.plugin import ChatRequest, Completion, Delta, EngineError, RequestError, Triplet
from agl_renderer import _images, _saving
from agl_renderer._files import ModelFiles
from agl_renderer._renderer import Prompt, Renderer
from agl_renderer._vision import Vision

_DEFAULT_MAX_TOKENS = 512
_DEFAULT_MAX_TOKENS_THINKING = 8192


@dataclass(frozen=True)
class Sampled:
    ids: list[int]
    logprobs: list[float]
    version: int


Sampler = Callable[[Prompt, int], Awaitable[list[Sampled]]]
"""(a prompt, the most tokens in a reply) to its request's `n` replies."""


class Chat(ModelFiles):
    """Building one reads a model's config and tokenizer, and no weights."""

    def __init__(
        self,
        model: str,
        context_length: int | None = None,
        pins: Mapping[str, str] | None = None,
        *,
        base: str | None = None,
    ) -> None:
        """`pins` are the spec's. `base` names the model that the folder `model` was tuned from."""
        super().__init__(model, pins or {}, base)
        own_limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self.context: int = min(filter(None, (context_length, own_limit)), default=2**31)
        self.renderer = Renderer(self.tokenizer, self.end_ids)
        self.end_ids = self.renderer.end_ids
        if Vision.fits(self):
            self.renderer.why_blind = (
                "the vllm, verl and tinker paths take only text: use the torch engine, or "
                "--endpoint to evaluate"
            )
        # So that a saved or exported model has the template that it was trained on.
        self.tokenizer.chat_template = self.renderer.chat_template

    async def complete(
        self, request: ChatRequest, sample: Sampler, max_tokens: int | None = None
    ) -> Completion:
        """`max_tokens` holds where the request sets none."""
        if vision := self.renderer.vision:
            for url in dict.fromkeys(_images.urls_in(request.messages)):
                await asyncio.to_thread(vision.expansion, url)  # which `render` then finds ready
        prompt = self.renderer.render(request)
        room = self._room(len(prompt.ids))
        usual = _DEFAULT_MAX_TOKENS_THINKING if prompt.may_think else _DEFAULT_MAX_TOKENS
        replies = await sample(prompt, min(request.max_tokens or max_tokens or usual, room))
        if len(replies) != request.n:
            raise EngineError(f"the sampler gave {len(replies)} replies for n={request.n}")
        choices = []
        for reply in replies:
            if not reply.ids or len(reply.logprobs) != len(reply.ids):
                raise EngineError(
                    f"the sampler gave {len(reply.ids)} `token_ids` and {len(reply.logprobs)} "
                    "`logprobs`; training needs one of each for every token"
                )
            end = self.renderer.length_until_stop(prompt, reply.ids)
            choices.append(self.renderer.parse(prompt, reply.ids[:end], reply.logprobs[:end]))
        written = sum(len(choice.token_ids) for choice in choices)
        version = min(reply.version for reply in replies)
        return Completion(
            choices,
            prompt.ids,
            len(prompt.ids),
            written,
            version,
            prompt.schema,
            ignored=self.renderer.ignored(prompt),
        )

    def watcher(
        self, prompt: Prompt, index: int, on_delta: Callable[[Delta], None] | None
    ) -> Callable[[list[int]], bool]:
        """A sampler calls it after each token, from any thread, to ask if the reply has ended."""
        has_stopped = self.renderer.stop_watcher(prompt)
        if not on_delta:
            return has_stopped
        loop, follower = asyncio.get_running_loop(), self.renderer.follower(prompt)

        def follow(token: int) -> None:
            if any(gained := follower.add(token)):
                on_delta(Delta(index, *gained, len(prompt.ids)))

        def watch(ids: list[int]) -> bool:
            if not (stopped := has_stopped(ids)):
                loop.call_soon_threadsafe(follow, ids[-1])
            return stopped

        return watch

    def encode(self, request: ChatRequest, reply: dict[str, Any]) -> Triplet:
        prompt_ids, response_ids = self.renderer.encode(request, reply)
        self._room(len(prompt_ids) + len(response_ids) - 1)
        images = _images.urls_in(request.messages)
        return Triplet(prompt_ids, response_ids, agent=request.agent, images=images)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self.renderer.render(request).ids)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def save(self, folder: Path, request_defaults: Mapping[str, Any] | None = None) -> None:
        """Write what another program needs to prompt and stop as we do. Save the weights first."""
        _saving.save_tokenizer(self.tokenizer, folder, request_defaults or {})
        ends = sorted(self.end_ids, key=lambda id: (id != self.renderer.turn_end, id))
        _saving.save_configs(self.generation_config, ends, folder)

    def _room(self, tokens: int) -> int:
        if tokens >= self.context:
            message = f"the prompt has {tokens} tokens, and the context holds {self.context}"
            raise RequestError(message, "context_length_exceeded")
        return self.context - tokens
