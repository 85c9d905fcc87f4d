"""The `tinker` engine: the weights are on a Tinker server, and only tokens travel."""

import asyncio
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tinker

from agl import AGLError, UsageError
from agl.plugin import ChatRequest, Completion, EngineSpec, Triplet, load_plugin
from agl_engine_tinker import _adapter
from agl_engine_tinker._checkpoint import FILE, UNNAMED, Checkpoint
from agl_engine_tinker._learner import SCRATCH_SECONDS, Learner
from agl_engine_tinker._options import TinkerOptions
from agl_engine_tinker._sampler import Sampler
from agl_engine_tinker._service import HOSTED, Service
from agl_renderer import Chat

_SERVER_PIN = "tinker server"  # no hub name has a space


class TinkerEngine:
    Options = TinkerOptions
    conformance = "agl_engine_tinker._conformance"

    def __init__(self, spec: EngineSpec, options: TinkerOptions) -> None:
        self._spec = spec
        self._options = options
        self._rate_factor = 1.0
        origin = self._origin = Checkpoint.saved_in(Path(spec.model))
        pins = {origin.base_model: origin.revision} if origin and origin.revision else {}
        base = origin.base_model if origin else None
        self._chat = Chat(spec.model, options.context_length, {**pins, **spec.pins}, base=base)
        if self._chat.adapter and not origin:
            raise UsageError(
                f"{spec.model} was not trained on Tinker, which takes no uploads: use the torch "
                f"engine, or start from {self._chat.base}"
            )
        server = spec.endpoint or (origin and origin.server) or spec.pins.get(_SERVER_PIN)
        self._lacks_server = server == UNNAMED and not os.environ.get("TINKER_BASE_URL")
        self._service = Service(
            None if server == UNNAMED else server, options.tinker_outage_seconds
        )
        self._sampler = Sampler(self._service, self._chat.end_ids, self._publish)
        self._learner: Learner | None = None
        self._reference: Learner | None = None

    async def start(self) -> None:
        service, chat = self._service, self._chat
        if self._lacks_server:
            raise UsageError(
                f"{self._spec.model} was trained on a Tinker server of your own: name it with "
                "--endpoint or TINKER_BASE_URL, or use the torch engine"
            )
        try:
            chat.context = min(chat.context, await service.open(chat.base) or chat.context)
            if self._origin:
                self._learner = await Learner.restored(service, self._origin.state, optimizer=False)
            elif self._spec.training:
                rank, seed = self._options.lora_rank, self._spec.seed
                self._learner = await Learner.new(service, chat.base, rank, seed)
        except BaseException:
            service.close()
            raise

    async def close(self) -> None:
        await self._sampler.close()
        self._service.close()

    async def complete(self, request: ChatRequest) -> Completion:
        return await self._chat.complete(request, self._sampler.sample)

    def version(self) -> int:
        return self._sampler.version

    def pins(self) -> dict[str, str]:
        return self._chat.pins | {_SERVER_PIN: self._service.url}

    def encode(self, request: ChatRequest, reply: dict[str, Any]) -> Triplet:
        return self._chat.encode(request, reply)

    def count_tokens(self, request: ChatRequest) -> int:
        return self._chat.count_tokens(request)

    def decode(self, ids: list[int]) -> str:
        return self._chat.decode(ids)

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        self._check_scorable(triplets)
        if not reference:
            return await self._policy().logprobs(triplets)
        if not self._reference:
            raise AGLError("there is no reference yet: call keep_reference first")
        return await self._reference.logprobs(triplets)

    async def apply_gradients(
        self, triplets: Sequence[Triplet], gradients: Sequence[Sequence[float]]
    ) -> dict[str, float]:
        self._check_scorable(triplets)
        adam = tinker.types.AdamParams(
            learning_rate=self._options.learning_rate * self._rate_factor,
            weight_decay=self._options.weight_decay,
            grad_clip_norm=self._options.max_grad_norm,
        )
        async with self._sampler.paused():
            metrics = await self._policy().step(triplets, gradients, adam)
            self._sampler.version += 1
        return metrics

    def scale_learning_rate(self, factor: float) -> None:
        self._rate_factor = factor

    async def keep_reference(self) -> None:
        """As a second adapter, so that the same kernels score it and the policy."""
        state = await self._policy().save_state(SCRATCH_SECONDS)
        self._reference = await Learner.restored(self._service, state, optimizer=False)

    async def save(self, folder: Path) -> None:
        """The adapter is downloaded too, so that the weights outlive the server's copy."""
        learner, chat, version = self._policy(), self._chat, self.version()
        state = await learner.save_state()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            await learner.download(archive := Path(scratch, "adapter.tar"))
            base = chat.base, chat.config, chat.revision
            await asyncio.to_thread(_adapter.unpack, archive, folder, *base)
        if chat.has_own_files:
            chat.save(folder)
        Checkpoint(
            base_model=chat.base,
            state=state,
            policy_version=version,
            revision=chat.revision,
            server=self._service.url,
        ).save(folder)

    async def load(self, folder: Path) -> None:
        if not (saved := Checkpoint.saved_in(folder)):
            raise UsageError(f"{folder} has no {FILE}: resume it with the engine that saved it")
        if saved.base_model != self._chat.base:
            raise UsageError(f"{folder} is a checkpoint of {saved.base_model}: set --model to that")
        async with self._sampler.paused():
            self._learner = await Learner.restored(self._service, saved.state, optimizer=True)
            self._sampler.version = saved.policy_version

    async def export(self, folder: Path) -> None:
        await self.export_as(folder, None, adapter=False)

    async def export_as(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        if (unconverted := Path(self._spec.model, _adapter.UNCONVERTED)).is_dir():
            if dtype or not adapter:
                raise UsageError(
                    f"Tinker's adapter names layers that {self._chat.base} lacks in transformers, "
                    "so it cannot be converted here: --adapter with no --dtype exports it as it is"
                )
            shutil.copytree(unconverted, folder, dirs_exist_ok=True)
            self._chat.save(folder, self._spec.request_defaults)
        else:
            engine: Any = load_plugin("engine", "torch")
            local = engine(dataclasses.replace(self._spec, device="cpu"), engine.Options())
            await local.export_as(folder, dtype, adapter=adapter)
        if origin := self._origin:  # so that the export serves as a model on Tinker too
            # It may be published, and must neither show a private address nor send a key there.
            server = origin.server if origin.server in (None, HOSTED) else UNNAMED
            origin.model_copy(update={"server": server}).save(folder)

    async def _publish(self) -> tinker.SamplingClient:
        if self._learner:
            return await self._learner.sampler()
        call = self._service.client.create_sampling_client_async(base_model=self._chat.base)
        return await self._service.result(f"serve {self._chat.base}", call)

    def _policy(self) -> Learner:
        if not self._learner:
            raise AGLError("this engine was not started for training")
        return self._learner

    def _check_scorable(self, triplets: Sequence[Triplet]) -> None:
        for triplet in triplets:
            if triplet.schema is not None:
                raise UsageError(
                    "a reply was sampled under a JSON schema or a grammar, which Tinker cannot "
                    "score: train on it with the torch engine"
                )
            if triplet.temperature != 1 and not self._options.any_temperature:
                raise UsageError(
                    f"a reply was sampled at temperature {triplet.temperature:g}, and Tinker "
                    "scores only at 1: set temperature=1, or any_temperature=true to accept a "
                    "biased gradient"
                )
