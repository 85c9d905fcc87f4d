"""The one copy of the weights that a sampler and a learner share."""

import logging

import torch

from agl import UsageError
from agl.plugin import EngineSpec, find_device
from agl_engine_torch._model.fast_paths import enable_fast_paths
from agl_engine_torch._model.grammar import Grammars
from agl_engine_torch._model.memory import release_memory
from agl_engine_torch._model.runner import ModelRunner
from agl_engine_torch._model.source import ModelSource
from agl_engine_torch._model.thread import ModelThread
from agl_engine_torch._model.vision import VisionEncoder
from agl_engine_torch._options import LearnerOptions

logger = logging.getLogger("agl")


class SharedModel:
    """The first user to open it loads the weights, and the last to close it frees them."""

    def __init__(self, spec: EngineSpec, options: LearnerOptions) -> None:
        self._spec, self._options = spec, options
        self._users: set[object] = set()
        self.device = find_device(spec.device)
        self.source = ModelSource(spec, options)
        self.version = 0

    async def open(self, user: object) -> None:
        is_first = not self._users
        self._users.add(user)
        if is_first:
            self.thread, self.version = ModelThread(), 0
            await self.thread.run(self._load)
            self.thread.busy_seconds = 0.0

    async def close(self, user: object) -> None:
        is_last = self._users == {user}
        self._users.discard(user)
        if is_last:
            await self.thread.close()
            for name in ("thread", "runner", "vision"):
                vars(self).pop(name, None)

    def clear_caches(self) -> None:
        """Call it before the weights change. It also frees the sampler's memory for training."""
        if self.thread.scheduler:
            self.thread.scheduler.clear_cache()
        self.runner.switch.cached.clear()
        release_memory()

    def _load(self) -> None:
        options, chat = self._options, self.source.chat
        device = torch.device(self.device.setup())
        precision = self.device.dtype() if options.precision == "auto" else options.precision
        logger.info("Computing on %s in %s", device, precision)
        dtype = getattr(torch, precision)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._spec.seed)
            model = self.source.load(dtype, device, training=self._spec.training)
        if self._spec.training and not options.lora:
            self._check_room(model, is_loaded=device.type == "cpu")
        adapters = self.source.policies.adapters or {"": "default"}
        self.runner = ModelRunner(model, device, dtype, adapters)
        enable_fast_paths(self.runner, self.device.memory() // 4, compiled=options.compile)
        self.vision = VisionEncoder(self.runner, self.source)
        self.grammars = Grammars(chat.tokenizer, self.runner.config.vocab_size, chat.end_ids)

    def _check_room(self, model: torch.nn.Module, *, is_loaded: bool) -> None:
        """The gradient and AdamW's two moments appear only at the first step."""
        needed = sum(weight.nbytes for weight in model.parameters()) * (3 if is_loaded else 4)
        if needed > (free := self.device.memory()):
            raise UsageError(
                f"training all weights needs {needed / 1e9:.1f} GB more, and {free / 1e9:.1f} GB "
                "is free: leave lora=true, or use --algorithm verl on several devices"
            )
