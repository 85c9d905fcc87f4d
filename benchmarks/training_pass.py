"""The training pass: its share of the machine's matrix-multiply rate, and what packing saves."""

import argparse
import asyncio
import json
import random
import sys
import time
from statistics import median
from typing import Any

import peft
import torch
import transformers
from measuring import SMOL, watched

from agl.plugin import EngineSpec, Triplet, load_plugin


def batch(lengths: list[int]) -> list[Triplet]:
    """No two share a token, and a tenth of each is its reply."""
    rows = [random.Random(n).choices(range(100, 49_000), k=size) for n, size in enumerate(lengths)]
    return [Triplet(row[: -len(row) // 10], row[-len(row) // 10 :]) for row in rows]


MIXED = batch([64, 96, 128, 160, 224, 288, 384, 512])


def best_rate(device: str) -> float:
    """Operations a second on large float32 matrices, by the fastest kernel that torch has."""
    a, b = torch.randn(2, 2048, 2048, device=device)
    kernels: list[Any] = [lambda: a @ b]
    if device == "cpu" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        onednn: Any = torch.ops.mkldnn._linear_pointwise
        kernels.append(lambda: onednn(a, b, None, "none", [], ""))
    times = []
    for kernel in kernels * 10:
        started = time.perf_counter()
        kernel()[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def operations(triplets: list[Triplet]) -> float:
    """Those that the gradient needs. A frozen weight takes two products, and LoRA's three."""
    config = transformers.AutoConfig.from_pretrained(SMOL)
    width, inner = config.hidden_size, config.intermediate_size
    keys = width * config.num_key_value_heads // config.num_attention_heads
    shapes = 2 * [(width, width), (width, keys)] + 3 * [(width, inner)]
    a_token = sum(4 * a * b + 6 * 16 * (a + b) for a, b in shapes)
    total = 0.0
    for each in triplets:
        tokens = len(each.prompt_ids) + len(each.response_ids) - 1
        total += config.num_hidden_layers * tokens * (a_token + 6 * tokens * width)
        total += 4 * len(each.response_ids) * width * config.vocab_size
    return total


async def packed(triplets: list[Triplet], device: str, repeats: int) -> list[float]:
    kind = load_plugin("engine", "torch")
    engine = kind(EngineSpec(SMOL, device=device, training=True), kind.Options(precision="float32"))
    await engine.start()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        await engine.update(triplets, lambda _, logprobs, __: -logprobs.mean())
        times.append(time.perf_counter() - started)
    await engine.close()
    return times


def padded(size: int, device: str) -> None:
    """Batches of a fixed number of rows, with logits for the replies alone."""
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model: Any = peft.get_peft_model(base, config).to(device)
    mixed = random.Random(0).sample(MIXED, len(MIXED))
    for start in range(0, len(mixed), size):
        rows = [torch.tensor(t.prompt_ids + t.response_ids) for t in mixed[start : start + size]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side="left").to(device)
        keep = ids.shape[1] // 10
        logits = model(ids, attention_mask=ids > 0, logits_to_keep=keep + 1, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, -keep:]).backward()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, help=argparse.SUPPRESS)  # one side, in a fresh process
    args = parser.parse_args()
    if args.rows is not None:
        padded(args.rows, args.device) if args.rows else asyncio.run(packed(MIXED, args.device, 1))
        on_gpu = args.device == "cuda" and round(torch.cuda.max_memory_allocated() / 1e9, 2)
        sys.exit(print(json.dumps({"gb": on_gpu})))
    unique, peak = batch([250] * 8), best_rate(args.device)
    rate = operations(unique) / median(asyncio.run(packed(unique, args.device, 6))[1:])
    figures = {
        "gflops": round(rate / 1e9),
        "best_gflops": round(peak / 1e9),
        "share": round(rate / peak, 2),
    }
    for name, rows in (
        ("packed_gb", 0),
        ("padded_by_2_gb", 2),
        ("padded_by_4_gb", 4),
        ("padded_by_8_gb", 8),
    ):
        done = watched([sys.executable, __file__, "--device", args.device, "--rows", rows])
        figures[name] = done.last_json()["gb"] or done.peak_gb
    print(json.dumps(figures))
