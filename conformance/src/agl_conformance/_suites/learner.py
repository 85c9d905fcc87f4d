"""The rules for an engine's learner. They train on fixed tokens, and start no sampler."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

from agl.plugin import Learner, Triplet
from agl_conformance._rules import NotApplicable, Subject, Suite, expect, expect_equal
from agl_conformance._suites.engine_parts import (
    PROMPT,
    Likelihood,
    built,
    gap_between,
    running,
    trainable,
)

suite = Suite()

_BATCH = [Triplet(PROMPT, list(range(20 + 9 * n, 24 + 10 * n))) for n in range(4)]


@contextlib.asynccontextmanager
async def _learner(
    subject: Subject, method: str | None = None, model: str | None = None
) -> AsyncIterator[Learner]:
    """`method` is an optional one that the rule needs."""
    with built(subject, model) as engine:
        learner = trainable(engine).learner
        if method and getattr(type(learner), method, None) in (None, getattr(Learner, method)):
            raise NotApplicable(f"it has no `{method}`")
        async with running(learner):
            yield learner


async def _after_a_step(learner: Learner, batch: list[Triplet]) -> list[list[float]]:
    await learner.step(batch, Likelihood())
    return await learner.logprobs(_BATCH)


@suite.rule(fix="Score each response token given the prompt and the tokens before it, and no more.")
async def logprobs(subject: Subject) -> None:
    """A token's score depends neither on later tokens nor on the rest of the batch."""
    starts = [dataclasses.replace(each, response_ids=each.response_ids[:2]) for each in _BATCH]
    async with _learner(subject) as learner:
        together = await learner.logprobs(_BATCH)
        alone = [(await learner.logprobs([each]))[0] for each in starts]
    expect_equal(list(map(len, together)), [len(t.response_ids) for t in _BATCH], "the lengths")
    gap = gap_between([each[:2] for each in together], alone)
    expect(gap < 0.02, f"scored alone, the same tokens differ by {gap:.3f} nats")


@suite.rule(fix="Take one descent step on the loss, return it as `loss`, and add 1 to the version.")
async def step(subject: Subject) -> None:
    """A step makes reinforced replies more likely."""
    async with _learner(subject) as learner:
        before = sum(map(sum, await learner.logprobs(_BATCH)))
        metrics = await learner.step(_BATCH, Likelihood())
        after = sum(map(sum, await learner.logprobs(_BATCH)))
        expect(after > before, f"their log-probability went from {before:.4f} to {after:.4f}")
        expect_equal(learner.version(), 1, "the version")
    loss = metrics.get("loss", 0.0)
    expect(abs(loss / before + 1) < 0.01, f"it reports a loss of {loss:.3f}, not {-before:.3f}")


@suite.rule(fix="Multiply the learning rate by `rate_factor`, for that step alone.")
async def rate_factor(subject: Subject) -> None:
    """A step at a hundredth of the rate is much smaller than the next at the full rate."""
    async with _learner(subject) as learner:
        before = await learner.logprobs(_BATCH)
        await learner.step(_BATCH, Likelihood(), rate_factor=0.01)
        between = await learner.logprobs(_BATCH)
        after = await _after_a_step(learner, _BATCH)
    small, full = gap_between(before, between), gap_between(between, after)
    expect(small < full / 4, f"the steps move a token by {small:.4f} and {full:.4f} nats")


@suite.rule(fix="Put back the weights and the optimizer's state, and add 1 to the version.")
async def undo(subject: Subject) -> None:
    """After an undo, training goes on as if the step had not been taken."""
    async with _learner(subject, "undo") as learner:
        before = await _after_a_step(learner, _BATCH[:1])
        unbroken = await _after_a_step(learner, _BATCH[2:])
    async with _learner(subject) as learner:
        await learner.step(_BATCH[:1], Likelihood())
        await learner.step(_BATCH[1:2], Likelihood(), undoable=True)
        await learner.undo()
        expect_equal(learner.version(), 3, "the version after two steps and an undo")
        undone = await _after_a_step(learner, _BATCH[2:])
    gap, size = gap_between(undone, unbroken), gap_between(before, unbroken)
    expect(gap < size / 20, f"the next step, of {size:.4f} nats a token, differs by {gap:.4f}")


@suite.rule(fix="Move each weight to `before + factor * (after - before)`, and keep the moments.")
async def rescale(subject: Subject) -> None:
    """A rescaled step is the step that a rate so many times as high would have taken."""
    async with _learner(subject, "rescale") as learner:
        await learner.step(_BATCH[:1], Likelihood(), rate_factor=0.25)
        before = await learner.logprobs(_BATCH)
        gentle = await _after_a_step(learner, _BATCH[2:])
    async with _learner(subject) as learner:
        await learner.step(_BATCH[:1], Likelihood(), undoable=True)
        await learner.rescale(0.5)
        await learner.rescale(0.5)
        expect_equal(learner.version(), 3, "the version after a step and two rescales")
        rescaled = await _after_a_step(learner, _BATCH[2:])
    gap, size = gap_between(rescaled, gentle), gap_between(before, gentle)
    expect(gap < size / 20, f"the next step, of {size:.4f} nats a token, differs by {gap:.4f}")


@suite.rule(fix="Return the hidden state that each token was predicted from, and not its own.")
async def hidden_states(subject: Subject) -> None:
    """A state knows all before its token, and nothing of the token itself."""
    async with _learner(subject, "hidden_states") as learner:
        one, other = await learner.hidden_states([Triplet(PROMPT, [n, 9]) for n in (7, 8)])
    expect_equal((len(one), len(other)), (2, 2), "the states of two tokens")
    before, after = (float((one[n] - other[n]).norm()) for n in (0, 1))
    expect(before < after / 10, f"a token moves its own state by {before:.3f}")


@suite.rule(fix="Keep a copy in `keep_reference` that no step touches.")
async def reference(subject: Subject) -> None:
    """The reference stays where it was kept."""
    async with _learner(subject, "keep_reference") as learner:
        await learner.keep_reference()
        before = await learner.logprobs(_BATCH)
        moved = gap_between(await _after_a_step(learner, _BATCH), before)
        gap = gap_between(await learner.logprobs(_BATCH, reference=True), before)
    expect(gap < moved / 10, f"it moved by {gap:.4f} nats a token, and the policy by {moved:.4f}")


@suite.rule(fix="Save and restore the weights, the optimizer's state and the version.")
async def checkpoints(subject: Subject) -> None:
    """Training from a checkpoint goes as if it had never stopped."""
    (folder := subject.folder / "checkpoint").mkdir()
    async with _learner(subject) as learner:
        saved = await _after_a_step(learner, _BATCH[:2])
        await learner.save(folder)
        unbroken = await _after_a_step(learner, _BATCH[2:])
    async with _learner(subject) as learner:
        await learner.load(folder)
        resumed = await _after_a_step(learner, _BATCH[2:])
        expect_equal(learner.version(), 2, "the version")
    gap, size = gap_between(resumed, unbroken), gap_between(saved, unbroken)
    expect(gap < size / 20, f"the next step, of {size:.4f} nats a token, differs by {gap:.4f}")


@suite.rule(fix="Write the weights of the spec's model, with any adapter merged in.")
async def export(subject: Subject) -> None:
    """An exported checkpoint is a model that scores as the trained one did."""
    saved, exported = subject.folder / "checkpoint", subject.folder / "exported"
    saved.mkdir()
    exported.mkdir()
    async with _learner(subject, "export") as learner:
        trained = await _after_a_step(learner, _BATCH)
        await learner.save(saved)
    with built(subject, str(saved)) as engine:
        await engine.learner.export(exported, None, adapter=False)
    async with _learner(subject, model=str(exported)) as learner:
        gap = gap_between(await learner.logprobs(_BATCH), trained)
    expect(gap < 0.02, f"the export and the checkpoint differ by {gap:.3f} nats a token")
