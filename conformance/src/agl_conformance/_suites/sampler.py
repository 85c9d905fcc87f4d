"""The rules for an engine's sampler. Only `loading` starts the learner too."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from agl.plugin import Sample, Sampler, TokenRequest, Triplet
from agl_conformance._rules import Subject, Suite, expect, expect_equal
from agl_conformance._suites.engine_parts import (
    PROMPT,
    Likelihood,
    built,
    expect_agreement,
    running,
    temperature_of,
    trainable,
)

suite = Suite()


@contextlib.asynccontextmanager
async def _sampler(subject: Subject) -> AsyncIterator[Sampler]:
    with built(subject) as engine:
        async with running(trainable(engine).sampler) as sampler:
            yield sampler


async def _one(sampler: Sampler, **fields: Any) -> Sample:
    return (await sampler.sample(TokenRequest(PROMPT, 6, **fields)))[0]


async def sampled(sampler: Sampler, temperature: float) -> list[Triplet]:
    samples = await sampler.sample(TokenRequest(PROMPT, 8, n=4, temperature=temperature))
    return [
        Triplet(
            PROMPT,
            each.ids,
            logprobs=each.logprobs,
            policy_version=each.version,
            temperature=temperature,
        )
        for each in samples
    ]


@suite.rule(fix="Return `n` samples of at most `max_tokens`, with a log-probability for each.")
async def samples(subject: Subject) -> None:
    """It gives the replies that were asked for, and every token's log-probability."""
    async with _sampler(subject) as sampler:
        found = await sampler.sample(TokenRequest(PROMPT, 5, n=3))
    expect_equal(len(found), 3, "the number of replies")
    for each in found:
        expect(1 <= len(each.ids) <= 5, f"a reply has {len(each.ids)} tokens, of at most 5")
        expect_equal(len(each.logprobs), len(each.ids), "the log-probabilities")
        expect(all(-math.inf < p <= 1e-6 for p in each.logprobs), "one is no log-probability")


@suite.rule(fix="End a reply at the first of `stop_ids`, and keep that token.")
async def stop_ids(subject: Subject) -> None:
    """A stop token ends the reply."""
    async with _sampler(subject) as sampler:
        whole = (await _one(sampler, temperature=0.0)).ids
        stop = whole[len(whole) // 2]
        cut = await _one(sampler, temperature=0.0, stop_ids=[stop])
    expect_equal(cut.ids, whole[: whole.index(stop) + 1], "the reply")


@suite.rule(fix="Draw each request's random numbers from its own `seed`.", optional=True)
async def seeds(subject: Subject) -> None:
    """The seed alone decides a reply, whatever else is in flight."""
    async with _sampler(subject) as sampler:
        alone = [(await _one(sampler, seed=seed)).ids for seed in range(6)]
        together = await asyncio.gather(*(_one(sampler, seed=seed) for seed in range(6)))
    expect_equal([each.ids for each in together], alone, "the replies in one batch")
    expect(any(each != alone[0] for each in alone), "every seed gives the same reply")


@suite.rule(fix="In `load`, take the new weights and version, and drop every cached prefix.")
async def loading(subject: Subject) -> None:
    """After `load`, replies come from the new weights, and say so."""
    with built(subject) as engine:
        pair, temperature = trainable(engine), temperature_of(subject)
        async with running(pair.sampler) as sampler, running(pair.learner) as learner:
            await sampler.load(learner)
            await learner.step(await sampled(sampler, temperature), Likelihood())
            await sampler.load(learner)
            new = await sampled(sampler, temperature)
            expect_equal(new[0].policy_version, learner.version(), "the version")
            await expect_agreement(learner, new)
