"""The rules for an engine. Its model is `--set model=`, its kit's, or the scripted server's."""

import asyncio
import base64
import contextlib
import dataclasses
import io
import json
import math
from collections.abc import AsyncIterator
from typing import Any

from agl.plugin import (
    ChatRequest,
    Choice,
    Engine,
    EngineSpec,
    Options,
    RequestError,
    ScriptedEngine,
    TrainableEngine,
    Triplet,
    capabilities,
)
from agl_conformance._rules import Broken, NotApplicable, Subject, Suite, expect, expect_equal
from agl_conformance._servers import scripted_server

suite = Suite()

_TEMPERATURE = 0.7
_CLOSE = 0.02  # nats a token, on average


@contextlib.asynccontextmanager
async def _started(subject: Subject, model: str | None = None) -> AsyncIterator[Any]:
    settings = dict(subject.settings)
    model, endpoint = model or settings.get("model"), settings.get("endpoint")
    with contextlib.ExitStack() as stack:
        if not model and subject.kit and hasattr(subject.kit, "model"):
            model = str(subject.kit.model(subject.folder / "model"))
        elif not model:
            model, endpoint = "scripted", stack.enter_context(scripted_server())
        training = issubclass(subject.plugin, TrainableEngine)
        spec = EngineSpec(model, endpoint, settings.get("device", "auto"), training=training)
        engine = subject.plugin(spec, getattr(subject.plugin, "Options", Options)(**settings))
        await engine.start()
        try:
            yield engine
        finally:
            await engine.close()


def _trainable(subject: Subject, *needs: type) -> contextlib.AbstractAsyncContextManager[Any]:
    if not issubclass(subject.plugin, TrainableEngine):
        raise NotApplicable("it takes no gradient steps")
    for capability in needs:
        if not issubclass(subject.plugin, capability):
            raise NotApplicable(f"it lacks the capability {capability.__name__}")
    return _started(subject)


def _request(content: Any = "Write a story.", **fields: Any) -> ChatRequest:
    usual = {"max_tokens": 24, "temperature": _TEMPERATURE, "top_p": 1.0}
    return ChatRequest([{"role": "user", "content": content}], **usual | fields)


async def _choice(engine: Engine, content: Any = "Write a story.", **fields: Any) -> Choice:
    return (await engine.complete(_request(content, **fields))).choices[0]


async def sample(engine: Engine) -> list[Triplet]:
    answer = await engine.complete(_request(n=4, max_tokens=8))
    about = {"temperature": _TEMPERATURE, "policy_version": answer.policy_version}
    return [
        Triplet(answer.prompt_ids, choice.token_ids, logprobs=choice.logprobs, **about)
        for choice in answer.choices
    ]


async def reinforce(engine: TrainableEngine, triplets: list[Triplet]) -> dict[str, float]:
    if isinstance(engine, capabilities.TakesLosses):
        return await engine.update(triplets, lambda index, logprobs, entropies: -logprobs.sum())
    if not isinstance(engine, capabilities.TakesGradients):
        raise Broken("it has neither `apply_gradients` nor `update`")
    return await engine.apply_gradients(triplets, [[-1.0] * len(t.response_ids) for t in triplets])


def gap_between(these: list[list[float]], those: list[list[float]]) -> float:
    pairs = [pair for a, b in zip(these, those, strict=True) for pair in zip(a, b, strict=True)]
    return sum(abs(a - b) for a, b in pairs) / len(pairs)


async def _expect_agreement(engine: TrainableEngine, triplets: list[Triplet]) -> None:
    gap = gap_between(await engine.logprobs(triplets), [triplet.logprobs for triplet in triplets])
    expect(gap < _CLOSE, f"the trainer and the sampler differ by {gap:.3f} nats a token")


@suite.rule(fix="Return `n` choices, each an assistant message in OpenAI's format.")
async def choices(subject: Subject) -> None:
    """It gives as many replies as were asked for."""
    async with _started(subject) as engine:
        completion = await engine.complete(_request(n=3))
    roles = [choice.message.get("role") for choice in completion.choices]
    expect_equal(roles, ["assistant"] * 3, "the replies' roles")


@suite.rule(fix="Return the ids and log-probabilities that were sampled, or set `token_error`.")
async def tokens(subject: Subject) -> None:
    """Every generated token comes with its id and its log-probability."""
    async with _started(subject) as engine:
        completion = await engine.complete(_request(n=2))
    if completion.token_error:
        raise NotApplicable(completion.token_error)
    expect_equal(len(completion.prompt_ids), completion.prompt_tokens, "the prompt's ids")
    sampled = sum(len(choice.token_ids) for choice in completion.choices)
    expect_equal(sampled, completion.completion_tokens, "the replies' ids")
    for choice in completion.choices:
        expect_equal(len(choice.logprobs), len(choice.token_ids), "the log-probabilities")
        expect(all(-math.inf < p <= 1e-6 for p in choice.logprobs), "one is no log-probability")


@suite.rule(fix='Stop at `max_tokens`, with the finish reason "length".')
async def length(subject: Subject) -> None:
    """A reply that is cut off says so."""
    async with _started(subject) as engine:
        completion = await engine.complete(_request(max_tokens=2, temperature=0.0))
    seen = (completion.completion_tokens, completion.choices[0].finish_reason)
    expect_equal(seen, (2, "length"), "the tokens and the finish reason")


@suite.rule(fix='End the text before the first stop string, with the finish reason "stop".')
async def stop(subject: Subject) -> None:
    """A stop string ends the reply."""
    async with _started(subject) as engine:
        whole = (await _choice(engine, temperature=0.0)).message["content"]
        letters = [letter for letter in whole[:-1] if letter.isascii() and letter.isprintable()]
        expect(letters, f"the model wrote nothing to stop at: {whole!r}")
        cut = await _choice(engine, temperature=0.0, stop=letters[-1:])
    wanted = (whole.partition(letters[-1])[0], "stop")
    expect_equal((cut.message["content"], cut.finish_reason), wanted, "the reply")


@suite.rule(fix="Draw each request's random numbers from its own `seed`.", optional=True)
async def seeds(subject: Subject) -> None:
    """The seed alone decides a reply, whatever else is in flight."""
    async with _started(subject) as engine:
        alone = [(await _choice(engine, seed=seed)).message for seed in range(8)]
        together = await asyncio.gather(*(_choice(engine, seed=seed) for seed in range(8)))
    expect_equal([choice.message for choice in together], alone, "the replies in one batch")
    expect(any(message != alone[0] for message in alone), "every seed gives the same reply")


@suite.rule(fix="Hold sampling to the schema in `response_format`.", optional=True)
async def json_output(subject: Subject) -> None:
    """A reply follows the JSON schema that was asked for."""
    answer = {"answer": {"enum": ["yes", "no"]}}
    schema = {"type": "object", "properties": answer, "required": ["answer"]}
    wanted = {"name": "reply", "schema": schema | {"additionalProperties": False}}
    async with _started(subject) as engine:
        form = {"type": "json_schema", "json_schema": wanted}
        text = (await _choice(engine, response_format=form, max_tokens=200)).message["content"]
    with contextlib.suppress(ValueError):
        if json.loads(text) in ({"answer": "yes"}, {"answer": "no"}):
            return
    raise Broken(f"the reply is {text!r}")


@suite.rule(fix='Raise RequestError(message, "context_length_exceeded"). Never cut a prompt.')
async def context(subject: Subject) -> None:
    """A prompt that is too long is refused by name."""
    async with _started(subject) as engine:
        try:
            await _choice(engine, " ".join(map(str, range(ScriptedEngine.context // 4))))
        except RequestError as error:
            return expect_equal(error.code, "context_length_exceeded", "the error's code")
    raise Broken("it answered a prompt of 750,000 characters")


@suite.rule(fix="Raise RequestError for content that the model cannot take.")
async def images(subject: Subject) -> None:
    """An image reaches the model or is refused, and is never dropped."""
    pixel = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
    text = {"type": "text", "text": "What is this?"}
    image = {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{pixel}"}}
    async with _started(subject) as engine:
        without = await engine.complete(_request([text]))
        with contextlib.suppress(RequestError):
            seen = await engine.complete(_request([text, image]))
            expect(seen.prompt_tokens > without.prompt_tokens, "the image added no token")


@suite.rule(fix="On cancellation, free what that call holds and nothing else.")
async def cancellation(subject: Subject) -> None:
    """A call that the agent hangs up on harms no other."""
    async with _started(subject) as engine:
        calls = [asyncio.create_task(_choice(engine, seed=seed)) for seed in range(4)]
        await asyncio.sleep(0.001)
        calls[0].cancel()
        results = await asyncio.gather(*calls[1:], _choice(engine), return_exceptions=True)
        await asyncio.gather(calls[0], return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    expect(not errors, f"another call ended with {errors[:1]}")


@suite.rule(fix="Score each triplet at its own temperature, as it was sampled.")
async def logprobs(subject: Subject) -> None:
    """The trainer's log-probabilities equal the sampler's."""
    async with _trainable(subject) as engine:
        await _expect_agreement(engine, await sample(engine))


@suite.rule(fix="Key each cache by the images too, and score with `Triplet.images`.", optional=True)
async def image_training(subject: Subject) -> None:
    """Two prompts that differ only in their image are sampled and scored apart."""
    if not issubclass(subject.plugin, TrainableEngine):
        raise NotApplicable("it takes no gradient steps")
    make = None if subject.settings.get("model") else getattr(subject.kit, "vision_model", None)
    urls, triplets = [_picture(color) for color in ("red", "blue")], []
    async with _started(subject, make and str(make(subject.folder / "seeing"))) as engine:
        for url in urls:
            parts = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": "?"},
            ]
            try:
                answer = await engine.complete(_request(parts, max_tokens=8))
            except RequestError as error:
                raise NotApplicable(f"it refuses images: {error}") from None
            (choice,) = answer.choices
            about = {"logprobs": choice.logprobs, "temperature": _TEMPERATURE, "images": [url]}
            triplets.append(Triplet(answer.prompt_ids, choice.token_ids, **about))
        if triplets[0].prompt_ids != triplets[1].prompt_ids:
            raise NotApplicable("its tokens tell images apart")
        swapped = dataclasses.replace(triplets[0], images=urls[1:])
        own, other = await engine.logprobs([triplets[0], swapped])
        expect(gap_between([own], [other]) > 1e-4, "another image changes no log-probability")
        await _expect_agreement(engine, triplets)


def _picture(color: str) -> str:
    from PIL import Image

    Image.new("RGB", (64, 64), color).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@suite.rule(fix="Take one descent step on the sum of the triplets' losses.")
async def update(subject: Subject) -> None:
    """A gradient step makes reinforced replies more likely."""
    async with _trainable(subject) as engine:
        triplets = await sample(engine)
        before = sum(map(sum, await engine.logprobs(triplets)))
        await reinforce(engine, triplets)
        after = sum(map(sum, await engine.logprobs(triplets)))
    expect(after > before, f"their log-probability went from {before:.4f} to {after:.4f}")


@suite.rule(fix="After an update, raise `policy_version` and drop every cached prefix.")
async def versions(subject: Subject) -> None:
    """Calls after an update come from the new weights, and say so."""
    async with _trainable(subject) as engine:
        old = await sample(engine)
        await reinforce(engine, old)
        new = await sample(engine)
        expect(new[0].policy_version > old[0].policy_version, "the policy version stayed")
        expect_equal(engine.version(), new[0].policy_version, "`version`")
        await _expect_agreement(engine, new)


@suite.rule(fix="Render the prompt as `complete` does, and end the reply as the model would.")
async def encoding(subject: Subject) -> None:
    """A reply that is given to imitate follows the very prompt that sampling would see."""
    async with _trainable(subject, capabilities.Encodes) as engine:
        sampled = await engine.complete(_request())
        short, long = (
            engine.encode(_request(), {"role": "assistant", "content": text})
            for text in ("No.", "Once upon a time.")
        )
    expect_equal(short.prompt_ids, sampled.prompt_ids, "the prompt's ids")
    expect(len(long.response_ids) > len(short.response_ids) > 1, "the reply is not in its tokens")
    expect_equal(short.response_ids[-1], long.response_ids[-1], "the token that ends a reply")


@suite.rule(fix="Return the hidden state that each token was predicted from, and not its own.")
async def states(subject: Subject) -> None:
    """A state knows all before its token, and nothing of the token itself."""
    async with _trainable(subject, capabilities.HasStates) as engine:
        first, *_ = await sample(engine)
        pair = [dataclasses.replace(first, response_ids=[n, 9]) for n in (7, 8)]
        one, other = await engine.states(pair)
    expect_equal((len(one), len(other)), (2, 2), "the states of two tokens")
    before, after = (float((one[n] - other[n]).norm()) for n in (0, 1))
    expect(before < after / 10, f"a token moves its own state by {before:.3f}")


@suite.rule(fix="Keep a copy in `keep_reference` that no update touches.")
async def reference(subject: Subject) -> None:
    """The reference stays where it was kept."""
    async with _trainable(subject, capabilities.KeepsReference) as engine:
        triplets = await sample(engine)
        await engine.keep_reference()
        before = await engine.logprobs(triplets)
        await reinforce(engine, triplets)
        moved = gap_between(await engine.logprobs(triplets), before)
        gap = gap_between(await engine.logprobs(triplets, reference=True), before)
    expect(gap < moved / 10, f"it moved by {gap:.4f} nats a token, and the policy by {moved:.4f}")


@suite.rule(fix="Save and restore the weights, the optimizer's state and the policy version.")
async def checkpoints(subject: Subject) -> None:
    """Training from a checkpoint goes as if it had never stopped."""

    async def go_on(engine: TrainableEngine) -> tuple[list[list[float]], int]:
        await reinforce(engine, triplets[2:])
        return await engine.logprobs(triplets), (await sample(engine))[0].policy_version

    (folder := subject.folder / "checkpoint").mkdir()
    async with _trainable(subject) as engine:
        triplets = await sample(engine)
        await reinforce(engine, triplets[:2])
        await engine.save(folder)
        saved = await engine.logprobs(triplets)
        unbroken, version = await go_on(engine)
    async with _trainable(subject) as engine:
        await engine.load(folder)
        resumed, resumed_version = await go_on(engine)
    gap, step = gap_between(resumed, unbroken), gap_between(saved, unbroken)
    expect(gap < step / 20, f"the next step, of {step:.4f} nats a token, differs by {gap:.4f}")
    expect_equal(resumed_version, version, "the policy version")


@suite.rule(fix="Write the weights of the spec's model, with any adapter merged in.")
async def export(subject: Subject) -> None:
    """An exported checkpoint is a model that scores as the trained one did."""
    saved, exported = subject.folder / "checkpoint", subject.folder / "exported"
    saved.mkdir()
    async with _trainable(subject, capabilities.Exports) as engine:
        triplets = await sample(engine)
        await reinforce(engine, triplets)
        await engine.save(saved)
        trained = await engine.logprobs(triplets)
    async with _started(subject, str(saved)) as engine:
        await engine.export(exported)
    async with _started(subject, str(exported)) as engine:
        pairs = zip(triplets, trained, strict=True)
        await _expect_agreement(engine, [dataclasses.replace(t, logprobs=p) for t, p in pairs])
