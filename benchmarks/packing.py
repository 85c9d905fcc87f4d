"""The memory of a training pass on rows of mixed lengths: packed, and in padded batches."""

import argparse
import asyncio
import json
import random
import sys

import model_speed
import peft
import torch
import transformers
from measuring import SMOL, watched
from training_pass import batch

MIXED = batch([64, 96, 128, 160, 224, 288, 384, 512], 49_000)


async def packed(args: argparse.Namespace) -> None:
    async with model_speed.started(SMOL, args) as engine:
        await model_speed.step(engine, MIXED, lambda _, logprobs, __: -logprobs.mean())


def padded(size: int, device: str) -> None:
    """Batches of a fixed number of rows, with logits for the replies alone."""
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, config).to(device)
    mixed = random.Random(0).sample(MIXED, len(MIXED))
    for start in range(0, len(mixed), size):
        rows = [torch.tensor(t.prompt_ids + t.response_ids) for t in mixed[start : start + size]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side="left").to(device)
        keep = ids.shape[1] // 10
        logits = model(ids, attention_mask=ids > 0, logits_to_keep=keep + 1, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, -keep:]).backward()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(dtype="float32", compile=True)
    parser.add_argument("sizes", type=int, nargs="*", default=[2, 4, 8], help="of padded batches")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rows", type=int, help=argparse.SUPPRESS)  # one side, in a fresh process
    args = parser.parse_args()
    if args.rows is not None:
        padded(args.rows, args.device) if args.rows else asyncio.run(packed(args))
        on_gpu = args.device == "cuda" and round(torch.cuda.max_memory_allocated() / 1e9, 2)
        sys.exit(print(json.dumps({"gb": on_gpu})))
    figures = {}
    for rows in (0, *args.sizes):
        done = watched([sys.executable, __file__, "--device", args.device, "--rows", rows])
        figures[f"padded_by_{rows}_gb" if rows else "packed_gb"] = (
            done.last_json()["gb"] or done.peak_gb
        )
    model_speed.show(figures, args.json)
