"""Helpers for tests that drive the torch engine directly."""

import contextlib

from agl.plugin import EngineSpec, Triplet
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._options import TorchOptions


@contextlib.asynccontextmanager
async def started(model, **options):
    settings = TorchOptions(**{"precision": "float32", "learning_rate": 1e-2} | options)
    engine = TorchEngine(EngineSpec(model, training=True), settings)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.close()


def to_triplets(completion, temperature):
    return [
        Triplet(
            completion.prompt_ids,
            choice.token_ids,
            logprobs=choice.logprobs,
            temperature=temperature,
            schema=completion.schema,
        )
        for choice in completion.choices
    ]
