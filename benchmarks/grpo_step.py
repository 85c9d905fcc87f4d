"""One GRPO step on the engine alone: its times, and whether sampler and trainer agree."""

import argparse
import asyncio
import time
from statistics import fmean
from typing import Any

import model_speed
import torch

from agl.plugin import Triplet


async def measure(model: str, args: argparse.Namespace) -> dict[str, Any]:
    async with model_speed.started(model, args) as engine:
        await engine.complete(model_speed.request(args.prompt, 8, 8, args.groups))  # loads kernels
        requests = [model_speed.request(args.prompt, args.reply, 8, n) for n in range(args.groups)]
        began = time.perf_counter()
        calls = [
            Triplet(answer.prompt_ids, choice.token_ids, logprobs=choice.logprobs)
            for answer in await asyncio.gather(*map(engine.complete, requests))
            for choice in answer.choices
        ]
        sampled, gaps = time.perf_counter(), {}
        advantages = [(-1) ** index for index in range(len(calls))]

        def loss(index: int, logprobs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            change, advantage = (
                logprobs - logprobs.new_tensor(calls[index].logprobs),
                advantages[index],
            )
            gaps[index], ratio = change.abs().mean().item(), change.exp()
            return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

        await model_speed.step(engine, calls, loss)
        trained, after = time.perf_counter(), await engine.learner.logprobs(calls)
        graphs = getattr(engine.sampler._scheduler.decoders[""], "graphs", None)
    moves = zip(advantages, after, calls, strict=True)
    gap, gain = (
        fmean(gaps.values()),
        fmean(a * (fmean(now) - fmean(c.logprobs)) for a, now, c in moves),
    )
    assert gap < args.max_gap, f"the sampler and the trainer differ by {gap:.3f} nats a token"
    assert gain > 0, "the step made the better replies no likelier"
    return {
        "sampling_seconds": round(sampled - began, 2),
        "training_seconds": round(trained - sampled, 2),
        "logprob_gap": round(gap, 4),
        "nats_gained": round(gain, 4),
        "graph_replays": graphs.replays if graphs else 0,
    }


def parser() -> argparse.ArgumentParser:
    parser = model_speed.parser_for(__doc__, "smollm2-135m")
    parser.add_argument("--groups", type=int, default=8, help="of 8 replies")
    parser.add_argument("--prompt", type=int, default=400, help="its tokens")
    parser.add_argument("--reply", type=int, default=128)
    parser.add_argument("--max-gap", type=float, default=0.1, help="0.1 would stop a run")
    return parser


if __name__ == "__main__":
    model_speed.main(parser(), measure)
