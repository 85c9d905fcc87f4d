"""The `torch` engine: one copy of the weights both samples and trains."""

import asyncio
import ctypes
import dataclasses
import functools
import logging
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from agl import UsageError
from agl.plugin import ChatRequest, Completion, Delta, EngineSpec, TokenLoss, Triplet, find_device
from agl_engine_torch._budgets import Budgets
from agl_engine_torch._cursor import Cursor
from agl_engine_torch._grammar import Grammars
from agl_engine_torch._graphs import Graphs
from agl_engine_torch._learner import Learner
from agl_engine_torch._model import Source
from agl_engine_torch._network import Network
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._queue import QueueTimes
from agl_engine_torch._reward_model import RewardModel
from agl_engine_torch._row_decoder import RowDecoder
from agl_engine_torch._sampler import Reply
from agl_engine_torch._sight import Sight
from agl_engine_torch._tree_decoder import TreeDecoder
from agl_engine_torch._worker import Worker
from agl_renderer import Prompt, Sampled

logger = logging.getLogger("agl")

OnDelta = Callable[[Delta], None]
FORMAT = 1
_STATE_FILE = "optimizer.pt"


class TorchEngine:
    Options = TorchOptions
    conformance = "agl_engine_torch._conformance"
    reward_model = RewardModel

    def __init__(self, spec: EngineSpec, options: TorchOptions) -> None:
        self._spec = spec
        self._options = options
        self._device = find_device(spec.device)
        self._source = Source(spec, options)
        self.quantized = bool(self._source.quantize)
        self._queue = QueueTimes()
        self._chat = self._source.chat

    async def start(self) -> None:
        self._worker = Worker()
        await self._worker.run(self._load_model)

    async def close(self) -> None:
        if worker := vars(self).pop("_worker", None):
            tokens = sum(decoder.tokens_computed for decoder in worker.decoders.values())
            logger.debug(
                "The model worked for %.1f s, and read %d tokens to sample", worker.seconds, tokens
            )
            await worker.close()
        for name in ("_network", "_sight", "_learner"):
            vars(self).pop(name, None)

    async def complete(self, request: ChatRequest) -> Completion:
        return await self.stream(request, None)

    async def stream(self, request: ChatRequest, on_delta: OnDelta | None) -> Completion:
        completion = await self._chat.complete(request, functools.partial(self._sample, on_delta))
        return dataclasses.replace(completion, policy=self._source.policies.of(request.agent))

    def queued(self, conversation: str) -> float:
        return self._queue.seconds(conversation)

    def version(self) -> int:
        return self._worker.version

    def pins(self) -> dict[str, str]:
        return self._chat.pins

    def encode(self, request: ChatRequest, reply: dict[str, Any]) -> Triplet:
        policy = self._source.policies.of(request.agent)
        return dataclasses.replace(self._chat.encode(request, reply), policy=policy)

    def count_tokens(self, request: ChatRequest) -> int:
        return self._chat.count_tokens(request)

    def decode(self, ids: list[int]) -> str:
        return self._chat.decode(ids)

    async def update(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        def update() -> dict[str, float]:
            with self._sight.showing(triplets) as seen:
                self._drop_cache()
                metrics = self._learner.accumulate(seen, loss) | {"grad_norm": self._learner.step()}
            self._worker.version += 1
            _release_memory()
            return metrics

        return await self._worker.compute(update)

    def scale_learning_rate(self, factor: float) -> None:
        self._learner.rate_factor = factor

    async def keep_reference(self) -> None:
        await self._worker.run(self._learner.keep_reference)

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        def score() -> list[list[float]]:
            with self._sight.showing(triplets) as seen:
                return self._learner.logprobs(seen, reference=reference)

        return await self._worker.compute(score)

    async def states(self, triplets: Sequence[Triplet]) -> list[Any]:
        def read() -> list[Any]:
            with self._sight.showing(triplets) as seen:
                return self._learner.states(seen)

        return await self._worker.compute(read)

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
            skipped = self._source.restore(self._network.model, folder)
            moments = {number - skipped: each for number, each in state["optimizer"].items()}
            self._learner.restore_optimizer(moments)
            self._worker.version = state["policy_version"]

        await self._worker.run(load)

    async def export(self, folder: Path) -> None:
        await self.export_as(folder, None, adapter=False)

    async def export_as(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        await asyncio.to_thread(self._source.export, folder, dtype, adapter=adapter)

    async def _sample(
        self, on_delta: OnDelta | None, prompt: Prompt, max_tokens: int
    ) -> list[Sampled]:
        request, schema = prompt.request, prompt.schema
        look = functools.cache(lambda: self._sight.look(prompt.ids, prompt.images))
        replies = [
            Reply(
                Cursor(list(prompt.ids)),
                policy=self._source.policies.of(request.agent),
                max_tokens=max_tokens,
                temperature=1.0 if request.temperature is None else request.temperature,
                top_p=1.0 if request.top_p is None else request.top_p,
                draws=random.Random(f"{request.seed}/{index}"),
                stopped=self._chat.watcher(prompt, index, on_delta),
                constraint=None if schema is None else self._grammars.constraint(schema),
                look=look if prompt.images else None,
            )
            for index in range(request.n)
        ]
        with self._queue.watching(request.conversation, replies):
            await self._worker.sample(replies)
        return [Sampled(reply.ids, reply.logprobs, reply.version) for reply in replies]

    def _load_model(self) -> None:
        options, training = self._options, self._spec.training
        device = torch.device(self._device.setup())
        precision = self._device.dtype() if options.precision == "auto" else options.precision
        logger.info("Computing on %s in %s", device, precision)
        dtype = getattr(torch, precision)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._spec.seed)
            model = self._source.load(dtype, device, training=training)
        adapters = self._source.policies.adapters or {"": "default"}
        network = Network(model, device, dtype, adapters)
        network.speed_up(self._device.memory() // 4, compiled=options.compile)
        budgets = Budgets(
            options, network.config, dtype, self._device.memory, on_cpu=device.type == "cpu"
        )
        self._network, self._worker.budgets = network, budgets
        self._sight = Sight(network, self._source)
        # Each policy gives the same tokens other keys and values, and so has its own cache.
        for policy in ("",) if "" in adapters else (*adapters, None):
            graphs = Graphs(network, wanted=device.type == "cuda" and options.compile is not False)
            self._worker.decoders[policy] = (
                TreeDecoder(network, policy, budgets, graphs)
                if network.takes_trees
                else RowDecoder(network, policy, budgets)
            )
        chat = self._chat
        self._grammars = Grammars(chat.tokenizer, network.config.vocab_size, chat.end_ids)
        self._learner = Learner(network, self._grammars, options, budgets)

    def _drop_cache(self) -> None:
        """Its keys and values came from the old weights, and training can use their memory."""
        for decoder in self._worker.decoders.values():
            decoder.clear()
        self._network.forget_weights()
        _release_memory()


def _release_memory() -> None:
    """Sampling and training free blocks of other sizes, and glibc would keep both lots."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
