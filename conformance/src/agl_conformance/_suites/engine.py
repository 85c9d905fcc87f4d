"""The rules for a whole engine. A trainable one's sampler and learner have suites of their own."""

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
    RequestError,
    ScriptedEngine,
    Triplet,
    capabilities,
)
from agl_conformance._rules import Broken, NotApplicable, Subject, Suite, expect, expect_equal
from agl_conformance._suites.engine_parts import (
    built,
    expect_agreement,
    gap_between,
    running,
    temperature_of,
    trainable,
)
from agl_conformance._suites.sampler import sampled

suite = Suite()


@contextlib.asynccontextmanager
async def _started(subject: Subject, model: str | None = None) -> AsyncIterator[Any]:
    with built(subject, model) as engine:
        async with running(engine):
            yield engine


def _request(content: Any = "Write a story.", **fields: Any) -> ChatRequest:
    usual = {"max_tokens": 24, "temperature": 0.7, "top_p": 1.0}
    return ChatRequest([{"role": "user", "content": content}], **usual | fields)


async def _choice(engine: Engine, content: Any = "Write a story.", **fields: Any) -> Choice:
    return (await engine.complete(_request(content, **fields))).choices[0]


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
    written = sum(len(choice.token_ids) for choice in completion.choices)
    expect_equal(written, completion.completion_tokens, "the replies' ids")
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
    """The learner's log-probabilities equal the sampler's."""
    async with _started(subject) as engine:
        pair = trainable(engine)
        await expect_agreement(pair.learner, await sampled(pair.sampler, temperature_of(subject)))


@suite.rule(fix="Key each cache by the images too, and score with `Triplet.images`.", optional=True)
async def image_training(subject: Subject) -> None:
    """Two prompts that differ only in their image are sampled and scored apart."""
    make = None if subject.settings.get("model") else getattr(subject.kit, "vision_model", None)
    urls, triplets = [_picture(color) for color in ("red", "blue")], []
    async with _started(subject, make and str(make(subject.folder / "seeing"))) as engine:
        learner = trainable(engine).learner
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
            about = {"logprobs": choice.logprobs, "temperature": 0.7, "images": [url]}
            triplets.append(Triplet(answer.prompt_ids, choice.token_ids, **about))
        if triplets[0].prompt_ids != triplets[1].prompt_ids:
            raise NotApplicable("its tokens tell images apart")
        swapped = dataclasses.replace(triplets[0], images=urls[1:])
        own, other = await learner.logprobs([triplets[0], swapped])
        expect(gap_between([own], [other]) > 1e-4, "another image changes no log-probability")
        await expect_agreement(learner, triplets)


def _picture(color: str) -> str:
    from PIL import Image

    Image.new("RGB", (64, 64), color).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@suite.rule(fix="Render the prompt as `complete` does, and end the reply as the model would.")
async def encoding(subject: Subject) -> None:
    """A reply that is given to imitate follows the very prompt that sampling would see."""
    async with _started(subject) as engine:
        answer = await engine.complete(_request())
        if not isinstance(engine, capabilities.Renders):
            raise NotApplicable("it lacks the capability Renders")
        short, long = (
            engine.encode(_request(), {"role": "assistant", "content": text})
            for text in ("No.", "Once upon a time.")
        )
    expect_equal(short.prompt_ids, answer.prompt_ids, "the prompt's ids")
    expect(len(long.response_ids) > len(short.response_ids) > 1, "the reply is not in its tokens")
    expect_equal(short.response_ids[-1], long.response_ids[-1], "the token that ends a reply")
