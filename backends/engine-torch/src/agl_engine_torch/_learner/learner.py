"""The `Learner` protocol on a Hugging Face model. Each method is one job on the model's thread."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from agl import UsageError
from agl.plugin import EngineSpec, Learner, Loss, Triplet
from agl_engine_torch._learner.micro_batches import MicroBatcher
from agl_engine_torch._learner.optimizer import Optimizer
from agl_engine_torch._model.memory import release_memory
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._options import LearnerOptions

T = TypeVar("T")
FORMAT = 1
_STATE_FILE = "optimizer.pt"


class TorchLearner(Learner):
    """Trains a LoRA adapter, or all weights. It pairs with any sampler."""

    def __init__(
        self, spec: EngineSpec, options: LearnerOptions, model: SharedModel | None = None
    ) -> None:
        """Only the torch engine passes `model`, to share the weights with its own sampler."""
        self._options = options
        self._model = model or SharedModel(spec, options)
        self.rescales = options.lora
        self.quantized = bool(self._model.source.quantize)
        """Whether the frozen weights are rounded to 4 bits. A sampler's must be rounded alike."""

    async def start(self) -> None:
        await self._model.open(self)
        self._batcher = MicroBatcher(self._model, self._options)
        self._optimizer = Optimizer(self._model.runner.model, self._options)

    async def close(self) -> None:
        await self._model.close(self)
        for name in ("_batcher", "_optimizer"):
            vars(self).pop(name, None)

    def version(self) -> int:
        return self._model.version

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        def score(encoded: list[Triplet]) -> list[list[float]]:
            with self._optimizer.using_reference() if reference else contextlib.nullcontext():
                return self._batcher.logprobs(encoded)

        return await self._run(score, triplets)

    async def hidden_states(self, triplets: Sequence[Triplet]) -> list[Any]:
        return await self._run(self._batcher.hidden_states, triplets)

    async def step(
        self,
        triplets: Sequence[Triplet],
        loss: Loss,
        *,
        rate_factor: float = 1.0,
        undoable: bool = False,
    ) -> dict[str, float]:
        def step(encoded: list[Triplet]) -> dict[str, float]:
            self._model.clear_caches()
            metrics = self._batcher.backward(encoded, loss)
            metrics["grad_norm"] = self._optimizer.step(rate_factor, undoable=undoable)
            self._model.version += 1
            release_memory()
            return metrics

        return await self._run(step, triplets)

    async def undo(self) -> None:
        await self._change_weights(self._optimizer.undo)

    async def rescale(self, factor: float) -> None:
        await self._change_weights(lambda: self._optimizer.rescale(factor))

    async def keep_reference(self) -> None:
        await self._model.thread.run(self._optimizer.keep_reference)

    async def write_weights(self, folder: Path) -> None:
        model = self._model
        await model.thread.run(lambda: model.source.save(model.runner.model, folder))

    async def save(self, folder: Path) -> None:
        def save() -> None:
            self._model.source.save(self._model.runner.model, folder)
            moments = self._optimizer.moments()
            state = {"format": FORMAT, "policy_version": self.version(), "optimizer": moments}
            torch.save(state, folder / _STATE_FILE)

        await self._model.thread.run(save)

    async def load(self, folder: Path) -> None:
        def load() -> None:
            state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
            if state["format"] != FORMAT:
                raise UsageError(f"{folder} has format {state['format']}: upgrade AGL")
            self._model.clear_caches()
            skipped = self._model.source.restore(self._model.runner.model, folder)
            moments = {index - skipped: each for index, each in state["optimizer"].items()}
            self._optimizer.load_moments(moments)
            self._model.version = state["policy_version"]

        await self._model.thread.run(load)

    async def export(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        await asyncio.to_thread(self._model.source.export, folder, dtype, adapter=adapter)

    async def _change_weights(self, change: Callable[[], None]) -> None:
        def run() -> None:
            self._model.clear_caches()
            change()
            self._model.version += 1

        await self._model.thread.run(run)

    async def _run(self, work: Callable[[list[Triplet]], T], triplets: Sequence[Triplet]) -> T:
        return await self._model.thread.run(lambda: self._model.vision.call_with(triplets, work))
