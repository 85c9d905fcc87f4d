"""Builds the engine that the engine, sampler and learner suites check."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from agl.plugin import EngineSpec, Learner, Loss, Options, TrainableEngine, Triplet
from agl_conformance._rules import NotApplicable, Subject, expect
from agl_conformance._servers import scripted_server

PROMPT = list(range(5, 13))
_CLOSE = 0.02  # nats a token, on average


class Likelihood(Loss):
    def term(self, index: int, logprobs: Any, entropies: Any) -> Any:
        return -logprobs.sum()

    def gradients(self, logprobs: Sequence[Sequence[float]]) -> tuple[float, list[list[float]]]:
        return -sum(map(sum, logprobs)), [[-1.0] * len(each) for each in logprobs]


@contextlib.contextmanager
def built(subject: Subject, model: str | None = None) -> Iterator[Any]:
    """Its model is `--set model=`, its kit's, or the scripted server's."""
    settings = dict(subject.settings)
    model, endpoint = model or settings.get("model"), settings.get("endpoint")
    with contextlib.ExitStack() as stack:
        if not model and subject.kit and hasattr(subject.kit, "model"):
            model = str(subject.kit.model(subject.folder / "model"))
        elif not model:
            model, endpoint = "scripted", stack.enter_context(scripted_server())
        spec = EngineSpec(model, endpoint, settings.get("device", "auto"))
        options = getattr(subject.plugin, "Options", Options)(**settings)
        if isinstance(engine := subject.plugin(spec, options), TrainableEngine):
            engine = subject.plugin(dataclasses.replace(spec, training=True), options)
        yield engine


@contextlib.asynccontextmanager
async def running(part: Any) -> AsyncIterator[Any]:
    await part.start()
    try:
        yield part
    finally:
        await part.close()


def trainable(engine: Any) -> TrainableEngine:
    if not isinstance(engine, TrainableEngine):
        raise NotApplicable("it has no sampler and learner")
    return engine


def temperature_of(subject: Subject) -> float:
    return getattr(subject.kit, "temperature", 0.7)


def gap_between(these: list[list[float]], those: list[list[float]]) -> float:
    pairs = [pair for a, b in zip(these, those, strict=True) for pair in zip(a, b, strict=True)]
    return sum(abs(a - b) for a, b in pairs) / len(pairs)


async def expect_agreement(learner: Learner, triplets: list[Triplet]) -> None:
    gap = gap_between(await learner.logprobs(triplets), [each.logprobs for each in triplets])
    expect(gap < _CLOSE, f"the learner and the sampler differ by {gap:.3f} nats a token")
