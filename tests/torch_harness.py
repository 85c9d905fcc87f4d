"""Helpers for tests that drive the torch engine directly."""

import contextlib

from agl.plugin import EngineSpec, Triplet
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._options import TorchOptions

LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
LINEAR_ATTENTION |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR_ATTENTION |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}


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
