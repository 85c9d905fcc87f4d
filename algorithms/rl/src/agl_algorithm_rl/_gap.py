"""The gap between the sampler's log-probabilities and the trainer's, on the same weights."""

import asyncio
import dataclasses
from statistics import fmean

from agl import AGLError
from agl.plugin import ChatRequest, Span, TrainableEngine, Triplet
from agl_algorithm_rl._batch import Batch

_CALLS, _TOKENS = 4, 32


def check_gap(gap: float, most: float) -> None:
    if not gap <= most:
        raise AGLError(
            f"the trainer and the sampler disagree by {gap:.3f} nats a token, so this step "
            "was not saved: try precision=float32, or raise max_logprob_gap"
        )


async def fresh_gap(engine: TrainableEngine, batch: Batch) -> float:
    """For a batch that older weights sampled: a few of its prompts are answered again."""
    fresh = await asyncio.gather(
        *(_again(engine, old, batch.calls[old.call_id]) for old in batch.triplets[:_CALLS])
    )
    pairs = zip(fresh, await engine.logprobs(fresh), strict=True)
    return fmean(abs(a - b) for call, own in pairs for a, b in zip(call.logprobs, own, strict=True))


async def _again(engine: TrainableEngine, old: Triplet, call: Span) -> Triplet:
    asked = call.model_call
    request = ChatRequest(
        asked["messages"],
        asked["tools"],
        max_tokens=min(_TOKENS, len(old.response_ids)),
        temperature=old.temperature,
        seed=int(call.id[:7], 16),
        extra=asked.get("template", {}),
        agent=old.agent,
    )
    completion = await engine.complete(request)
    (choice,) = completion.choices
    sampled = {"response_ids": choice.token_ids, "logprobs": choice.logprobs}
    return dataclasses.replace(
        old, prompt_ids=completion.prompt_ids, schema=completion.schema, **sampled
    )
