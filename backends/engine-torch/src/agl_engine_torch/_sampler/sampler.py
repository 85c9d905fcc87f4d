"""The `Sampler` protocol, on the same copy of the weights that the learner trains."""

import asyncio
import functools
import logging
import random

from agl import UsageError
from agl.plugin import RequestError, Sample, TokenRequest, Weights
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._sampler.scheduler import Reply, Scheduler
from agl_engine_torch._sampler.sequence import Sequence

logger = logging.getLogger("agl")


class TorchSampler:
    def __init__(self, model: SharedModel, options: TorchOptions, learner: Weights) -> None:
        """`learner` is the one that trains `model`."""
        self._model, self._options, self._learner = model, options, learner

    async def start(self) -> None:
        await (model := self._model).open(self)
        self._scheduler = await model.thread.run(lambda: Scheduler(model, self._options))
        model.thread.scheduler = self._scheduler

    async def close(self) -> None:
        if scheduler := vars(self).pop("_scheduler", None):
            await self._model.thread.run(lambda: setattr(self._model.thread, "scheduler", None))
            tokens = sum(decoder.tokens_computed for decoder in scheduler.decoders.values())
            message = "The model worked for %.1f s, and read %d tokens to sample"
            logger.debug(message, self._model.thread.busy_seconds, tokens)
        await self._model.close(self)

    async def sample(self, request: TokenRequest) -> list[Sample]:
        model, schema = self._model, request.schema
        if request.policy not in self._scheduler.decoders:
            raise RequestError(f"the model has no policy {request.policy!r}")
        encode = functools.cache(lambda: model.vision.encode(request.prompt_ids, request.images))
        replies = []
        for index in range(request.n):
            seq, rng = Sequence(list(request.prompt_ids)), random.Random(f"{request.seed}/{index}")
            constraint = None if schema is None else model.grammars.constraint(schema)
            replies.append(Reply(request, index, seq, rng, constraint, encode))
        model.thread.schedule(replies)
        await asyncio.gather(*(asyncio.wrap_future(reply.done) for reply in replies))
        return [Sample(reply.ids, reply.logprobs, reply.version) for reply in replies]

    async def load(self, weights: Weights) -> None:
        """Nothing to copy: the learner's step has changed the shared weights already."""
        if weights is not self._learner:
            raise UsageError(
                "the torch engine's sampler shares its weights with its own learner, and cannot "
                f"load those of {type(weights).__name__}: pair that with another sampler"
            )
