"""The `Learner` protocol on a Tinker server. It has no hidden states."""

import asyncio
import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tinker

from agl import AGLError, UsageError
from agl.plugin import EngineError, EngineSpec, Learner, Loss, Triplet
from agl_engine_tinker import _adapter
from agl_engine_tinker._checkpoint import FILE, UNNAMED, Checkpoint
from agl_engine_tinker._model import RemoteModel
from agl_engine_tinker._options import TinkerOptions
from agl_engine_tinker._service import HOSTED
from agl_engine_tinker._training_client import SCRATCH_SECONDS, TrainingClient

_UNCONVERTIBLE = "Tinker's adapter names layers that transformers lacks, so it cannot be converted"


class TinkerLearner(Learner):
    only_temperature = 1.0

    def __init__(self, spec: EngineSpec, options: TinkerOptions, model: RemoteModel) -> None:
        self._spec, self._options, self._model = spec, options, model
        self._reference: TrainingClient | None = None
        self._before_step: str | None = None
        """The tinker:// path of the state that `undo` goes back to."""

    async def start(self) -> None:
        model, rank, seed = self._model, self._options.lora_rank, self._spec.seed
        await model.open(self)
        if not model.adapter:
            async with model.changing():
                model.adapter = await TrainingClient.new(model.service, model.chat.base, rank, seed)

    async def close(self) -> None:
        self._model.close(self)

    def version(self) -> int:
        return self._model.version

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        self._check_scorable(triplets)
        if not reference:
            return await self._policy().logprobs(triplets)
        if not self._reference:
            raise AGLError("there is no reference yet: call keep_reference first")
        return await self._reference.logprobs(triplets)

    async def step(
        self,
        triplets: Sequence[Triplet],
        loss: Loss,
        *,
        rate_factor: float = 1.0,
        undoable: bool = False,
    ) -> dict[str, float]:
        self._check_scorable(triplets)
        adam = tinker.types.AdamParams(
            learning_rate=self._options.learning_rate * rate_factor,
            weight_decay=self._options.weight_decay,
            grad_clip_norm=self._options.max_grad_norm,
        )
        async with self._model.changing():
            before = await self._policy().save_state(SCRATCH_SECONDS) if undoable else None
            metrics = await self._policy().step(triplets, loss, adam)
            self._before_step = before
            self._model.version += 1
        return metrics

    async def undo(self) -> None:
        if not self._before_step:
            raise EngineError("there is no step to undo: take it with undoable=True")
        await self._restore(self._before_step, self.version() + 1)

    async def keep_reference(self) -> None:
        """As a second adapter, so that the same kernels score it and the policy."""
        state = await self._policy().save_state(SCRATCH_SECONDS)
        self._reference = await TrainingClient.restored(self._model.service, state, optimizer=False)

    async def write_weights(self, folder: Path) -> None:
        await self._download(folder)
        if (folder / _adapter.UNCONVERTED).is_dir():
            raise UsageError(f"{_UNCONVERTIBLE}: sample from it on Tinker")

    async def save(self, folder: Path) -> None:
        """The adapter is downloaded too, so that the weights outlive the server's copy."""
        chat, version = self._model.chat, self.version()
        state = await self._policy().save_state()
        await self._download(folder)
        Checkpoint(
            base_model=chat.base,
            state=state,
            policy_version=version,
            revision=chat.revision,
            server=self._model.service.url,
        ).save(folder)

    async def load(self, folder: Path) -> None:
        if not (saved := Checkpoint.saved_in(folder)):
            raise UsageError(f"{folder} has no {FILE}: resume it with the engine that saved it")
        if saved.base_model != self._model.chat.base:
            raise UsageError(f"{folder} is a checkpoint of {saved.base_model}: set --model to that")
        await self._restore(saved.state, saved.policy_version)

    async def export(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        if (unconverted := Path(self._spec.model, _adapter.UNCONVERTED)).is_dir():
            if dtype or not adapter:
                fix = "--adapter with no --dtype exports it as it is"
                raise UsageError(f"{_UNCONVERTIBLE}: {fix}")
            shutil.copytree(unconverted, folder, dirs_exist_ok=True)
            self._model.chat.save(folder, self._spec.request_defaults)
        else:
            # Imported here: nothing else needs PEFT, which takes seconds to import.
            from agl_engine_torch import LearnerOptions, TorchLearner

            local = TorchLearner(dataclasses.replace(self._spec, device="cpu"), LearnerOptions())
            await local.export(folder, dtype, adapter=adapter)
        if origin := self._model.origin:  # so that the export serves as a model on Tinker too
            # An export may be published: it must not show a private address, or send keys there.
            server = origin.server if origin.server in (None, HOSTED) else UNNAMED
            origin.model_copy(update={"server": server}).save(folder)

    async def _restore(self, state: str, version: int) -> None:
        model = self._model
        async with model.changing():
            model.adapter = await TrainingClient.restored(model.service, state, optimizer=True)
            model.version, self._before_step = version, None

    async def _download(self, folder: Path) -> None:
        chat = self._model.chat
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            await self._policy().download(archive := Path(scratch, "adapter.tar"))
            await asyncio.to_thread(_adapter.unpack, archive, folder, chat)
        if chat.has_own_files:
            chat.save(folder)

    def _policy(self) -> TrainingClient:
        if not self._model.adapter:
            raise AGLError("this engine was not started for training")
        return self._model.adapter

    def _check_scorable(self, triplets: Sequence[Triplet]) -> None:
        for triplet in triplets:
            if triplet.schema is not None:
                raise UsageError(
                    "a reply was sampled under a JSON schema or a grammar, which Tinker cannot "
                    "score: train on it with the torch engine"
                )
            if triplet.temperature != 1:
                raise UsageError(
                    f"a reply was sampled at temperature {triplet.temperature:g}, and Tinker "
                    "scores only at 1: set temperature=1"
                )
