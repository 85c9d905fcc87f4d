"""The gap between the sampler's log-probabilities and the trainer's, on the same weights."""

import asyncio
import dataclasses
import zlib
from collections.abc import Sequence
from statistics import fmean

from agl import AGLError
from agl.plugin import Sampler, TokenRequest, TrainableEngine, Triplet

_CALLS, _TOKENS = 4, 32


def check_gap(gap: float, most: float, fix: str = "try precision=float32") -> None:
    if not gap <= most:
        raise AGLError(
            f"the trainer and the sampler disagree by {gap:.3f} nats a token, so this step "
            f"was not saved: {fix}, or raise max_logprob_gap"
        )


async def resampled_gap(engine: TrainableEngine, stale: Sequence[Triplet]) -> float:
    """For a batch that older weights sampled: a few of its prompts are sampled again."""
    fresh = await asyncio.gather(*(_resample(engine.sampler, each) for each in stale[:_CALLS]))
    pairs = zip(fresh, await engine.learner.logprobs(fresh), strict=True)
    return fmean(abs(a - b) for call, own in pairs for a, b in zip(call.logprobs, own, strict=True))


async def _resample(sampler: Sampler, call: Triplet) -> Triplet:
    request = TokenRequest(
        call.prompt_ids,
        min(_TOKENS, len(call.response_ids)),
        temperature=call.temperature,
        seed=zlib.crc32(call.call_id.encode()) >> 1,
        images=call.images,
        policy=call.policy,
    )
    (sample,) = await sampler.sample(request)
    return dataclasses.replace(call, response_ids=sample.ids, logprobs=sample.logprobs, schema=None)
