"""What the benchmarks on a model's speed share: models, an engine, and the machine's limits."""

import argparse
import asyncio
import contextlib
import importlib.util
import json
import random
import sqlite3  # noqa: F401  # conda's cannot load after pip's torch
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from agl.plugin import ChatRequest, EngineSpec, Triplet, find_device, load_plugin
from agl_engine_torch._conformance import model as save_random

FIRST_RELEASE = "ff15507"
HAS_PEFT = importlib.util.find_spec("peft") is not None

_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
_QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
_QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936}
_QWEN3 = _QWEN | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_HYBRID = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "head_dim": 128}
_HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "vocab_size": 49152}
_SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_hidden_layers": 4}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "smollm2-135m": ("llama", _SMOL),
    "qwen2.5-1.5b": ("qwen2", _QWEN),
    "small-qwen3.5": ("qwen3_5_text", _HYBRID),
    "small-152k-words": ("qwen2", _SMALL | {"vocab_size": 152064}),
    "small-large-keys": ("qwen2", _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen3-0.6b": ("qwen3", _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072}),
    "tiny": ("llama", {}),
    "tiny-qwen3.5": ("qwen3_5_text", _LINEAR | {"head_dim": 16}),
}


def parser_for(description: str | None, shape: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--shape", default=shape, choices=SHAPES, help="of the random model")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="the fallback")
    parser.add_argument("--json", action="store_true")
    return parser


def main(parser: argparse.ArgumentParser, measure: Callable[..., Any]) -> None:
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        show(asyncio.run(measure(save_model(args.shape, Path(folder)), args)), args.json)


def show(figures: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(figures) if as_json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


def save_model(shape: str, folder: Path) -> str:
    """Random weights in bfloat16, as models are published. No token ends its replies."""
    transformers.utils.logging.disable_progress_bar()
    architecture, sizes = SHAPES[shape]
    usual = {"max_position_embeddings": 32768, "tie_word_embeddings": True, "eos_token_id": None}
    save_random(folder, architecture, **usual, initializer_range=0.02, dtype="bfloat16", **sizes)
    if shape == "small-large-keys":
        enlarge_queries_and_keys(folder)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = None
    tokenizer.save_pretrained(folder)
    return str(folder)


def enlarge_queries_and_keys(folder: Path) -> None:
    """As in Qwen2.5's first layer, large biases add thousands to every attention score."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
    attention = model.model.layers[0].self_attn
    for layer, bias in ((attention.q_proj, 60), (attention.k_proj, 160)):
        # The last of each half of a head, which rotary positions turn the least.
        layer.bias.data.view(-1, attention.head_dim // 2)[:, -1] = bias
    for layer in (attention.v_proj, attention.o_proj):
        layer.weight.data *= 4
    model.save_pretrained(folder)


@contextlib.asynccontextmanager
async def started(model: str, args: argparse.Namespace) -> AsyncIterator[Any]:
    """As in training, with a LoRA adapter of rank 16."""
    kind = load_plugin("engine", "torch")
    settings = {"precision": args.dtype, "lora": HAS_PEFT, "learning_rate": 1e-4}
    options = kind.Options(**settings if args.compile else settings | {"compile": False})
    engine = kind(EngineSpec(model, device=args.device, training=True), options)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.close()


async def step(engine: Any, triplets: list[Triplet], term: Callable[..., torch.Tensor]) -> None:
    """One training step. `term` is the `Loss` protocol's."""
    await engine.learner.step(triplets, SimpleNamespace(term=term))
    await engine.sampler.load(engine.learner)


def request(prompt_tokens: int, reply_tokens: int, n: int, seed: int) -> ChatRequest:
    """A random model's tokens are bytes, and its template adds 19."""
    text = "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=prompt_tokens - 19))
    return ChatRequest([{"role": "user", "content": text}], n=n, max_tokens=reply_tokens, seed=seed)


def fastest(work: Callable[[], torch.Tensor], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - began)
    return min(times)


def multiply_rate(args: argparse.Namespace, config: Any) -> float:
    """Operations a second on large matrices, by the fastest kernel that torch has."""
    place, dtype = find_device(args.device).setup(), args.dtype
    size = min(2048, 4 * config.hidden_size) * (1 if place == "cpu" else 4)
    a, b = torch.randn(2, size, size, device=place, dtype=getattr(torch, dtype))
    kernels: list[Any] = [lambda: a @ b]
    if place == "cpu" and dtype == "float32" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        onednn: Any = torch.ops.mkldnn._linear_pointwise
        kernels.append(lambda: onednn(a, b, None, "none", [], ""))
    return 2 * size**3 / min(fastest(kernel, 5) for kernel in kernels)


def linear_shapes(config: Any) -> list[tuple[int, int]]:
    """Those of one layer, in order."""
    width, inner = config.hidden_size, config.intermediate_size
    head = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    return [(width, queries), *2 * [(width, keys)], (queries, width)] + 3 * [(width, inner)]
