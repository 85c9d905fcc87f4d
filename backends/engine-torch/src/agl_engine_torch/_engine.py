"""The `torch` engine: one copy of the weights both samples and trains."""

import asyncio
import ctypes
import functools
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from agl import UsageError
from agl.plugin import (
    ChatRequest,
    Completion,
    EngineSpec,
    RequestError,
    TokenLoss,
    Triplet,
    find_device,
)
from agl_engine_torch._decoders import Cursor, RowDecoder, TreeDecoder
from agl_engine_torch._grammar import Grammars
from agl_engine_torch._learner import Learner
from agl_engine_torch._model import Source, restore
from agl_engine_torch._network import Network
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._sampler import Reply
from agl_engine_torch._worker import Worker
from agl_renderer import Renderer

FORMAT = 1
_STATE_FILE = "optimizer.pt"
_DEFAULT_MAX_TOKENS = 512


class TorchEngine:
    Options = TorchOptions
    conformance = "agl_engine_torch._conformance"

    def __init__(self, spec: EngineSpec, options: TorchOptions) -> None:
        self._spec = spec
        self._options = options
        self._device = find_device(spec.device)
        self._source = Source(spec.model)
        self._end_ids = self._source.end_ids()
        self._renderer = Renderer(self._source.tokenizer, self._end_ids)
        config = self._source.config.get_text_config()
        limits = (options.context_length, getattr(config, "max_position_embeddings", None))
        self._context = min(filter(None, limits), default=2**31)
        self._grammars = Grammars(self._source.tokenizer, config.vocab_size, self._end_ids)

    async def start(self) -> None:
        self._worker = Worker()
        await self._worker.run(self._load_model)

    async def close(self) -> None:
        if worker := vars(self).pop("_worker", None):
            await worker.close()
        for name in ("_network", "_learner"):
            vars(self).pop(name, None)

    async def complete(self, request: ChatRequest) -> Completion:
        prompt = self._renderer.render(request)
        if (room := self._context - len(prompt.ids)) < 1:
            message = (
                f"the prompt has {len(prompt.ids)} tokens, and the context holds {self._context}"
            )
            raise RequestError(message, "context_length_exceeded")
        replies = [
            Reply(
                Cursor(list(prompt.ids)),
                max_tokens=min(request.max_tokens or _DEFAULT_MAX_TOKENS, room),
                temperature=1.0 if request.temperature is None else request.temperature,
                top_p=1.0 if request.top_p is None else request.top_p,
                draws=random.Random(f"{request.seed}/{index}"),
                stopped=functools.partial(self._renderer.stopped, prompt),
                constraint=None
                if prompt.schema is None
                else self._grammars.constraint(prompt.schema),
            )
            for index in range(request.n)
        ]
        await self._worker.sample(replies)
        return Completion(
            choices=[self._renderer.parse(prompt, reply.ids, reply.logprobs) for reply in replies],
            prompt_ids=prompt.ids,
            prompt_tokens=len(prompt.ids),
            completion_tokens=sum(len(reply.ids) for reply in replies),
            policy_version=replies[0].version,
            schema=prompt.schema,
        )

    async def update(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        def update() -> dict[str, float]:
            self._drop_cache()
            metrics = self._learner.accumulate(triplets, loss) | {"grad_norm": self._learner.step()}
            self._worker.version += 1
            _release_memory()
            return metrics

        return await self._worker.run(update)

    async def keep_reference(self) -> None:
        await self._worker.run(self._learner.keep_reference)

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        return await self._worker.run(lambda: self._learner.logprobs(triplets, reference=reference))

    async def save(self, folder: Path) -> None:
        def save() -> None:
            self._source.save(self._network.model, folder)
            moments = self._learner.optimizer_state()
            state = {"format": FORMAT, "policy_version": self._worker.version, "optimizer": moments}
            torch.save(state, folder / _STATE_FILE)

        await self._worker.run(save)

    async def load(self, folder: Path) -> None:
        def load() -> None:
            state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
            if state["format"] != FORMAT:
                raise UsageError(f"{folder} has format {state['format']}: upgrade agl-engine-torch")
            self._drop_cache()
            restore(self._network.model, folder)
            self._learner.restore_optimizer(state["optimizer"])
            self._worker.version = state["policy_version"]

        await self._worker.run(load)

    async def export(self, folder: Path) -> None:
        # Merged in float32: rounding to bfloat16 would erase much of a small adapter.
        await asyncio.to_thread(
            lambda: self._source.save(self._source.merged(torch.float32), folder)
        )

    def _load_model(self) -> None:
        options, training = self._options, self._spec.training
        device = torch.device(self._device.setup())
        dtype = getattr(
            torch, self._device.dtype() if options.precision == "auto" else options.precision
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._spec.seed)
            model = self._source.load(options, dtype, training=training)
        network = self._network = Network(model, device, dtype)
        if network.takes_trees:
            self._worker.decoder = TreeDecoder(network, options.cache_tokens)
        else:
            self._worker.decoder = RowDecoder(network)
        if training:
            self._learner = Learner(network, self._grammars, options)

    def _drop_cache(self) -> None:
        """Its keys and values came from the old weights, and training can use their memory."""
        assert self._worker.decoder
        self._worker.decoder.clear()
        _release_memory()


def _release_memory() -> None:
    """Sampling and training free blocks of other sizes, and glibc would keep both lots."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
