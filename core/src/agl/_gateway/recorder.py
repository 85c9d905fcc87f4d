"""Answers one model call under the run's rules, and records it before the agent sees the reply."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from agl._contracts import lessons
from agl._contracts.capabilities import Renders
from agl._contracts.chat import SIMULATED_USER, ChatRequest, Completion
from agl._contracts.deltas import RecentCalls
from agl._contracts.engine import Engine
from agl._contracts.errors import (
    AGLError,
    EngineError,
    RequestError,
    StaleAttemptError,
    UsageError,
    describe,
)
from agl._contracts.images import store_span_images
from agl._contracts.masking import masked_text
from agl._contracts.rollouts import Claim
from agl._contracts.store import RunnerStore
from agl._contracts.trajectories import Span
from agl._gateway import overrides, refused_prompts
from agl._gateway.budget import BudgetError, Meter
from agl._gateway.call_warnings import CallWarnings
from agl._gateway.demonstrations import Demonstration
from agl._gateway.images import ImageValidator
from agl._gateway.options import CallOptions
from agl._gateway.responding import OnDelta
from agl._gateway.stopwatch import Stopwatch
from agl._gateway.tool_loops import MOST_REPEATS, ToolLoop

logger = logging.getLogger("agl")

_FAILED_ROUNDS = 3
_STUCK = (
    f"this rollout made the same tool call {MOST_REPEATS} times in a row, with the same result. "
    "If your agent has to do that, set max_calls"
)


@dataclass
class Call:
    claim: Claim
    request: ChatRequest
    agent: str | None = None
    parent_id: str | None = None
    idempotency_key: str | None = None
    is_retry: bool = False
    seed: int | None = None
    model: str | None = None
    """The model name in the agent's request."""
    notes: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    start: float = field(default_factory=time.time)
    digest: str = ""
    lessons: str = ""
    """Tuned text for its system message."""


@dataclass
class _CallLog:
    """The calls that one attempt has made so far."""

    repeats: Counter[str] = field(default_factory=Counter)
    latest: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    user_calls: int = 0
    waited: Stopwatch = field(default_factory=Stopwatch)
    loop: ToolLoop = field(default_factory=ToolLoop)
    recent: RecentCalls = field(default_factory=RecentCalls)


class Recorder:
    def __init__(self, store: RunnerStore | None, options: CallOptions, meter: Meter) -> None:
        self.meter = meter
        self._engine: Engine | None = None
        self.needs_tokens = False
        self.ends_loops = False
        """Whether a rollout that is stuck on one tool call has used up its calls."""
        self.failure: AGLError | None = None
        """Set when no further call can be of use: the run should stop."""
        self.tokens = 0
        self.demonstrations: dict[str, Demonstration] = {}
        """By rollout."""
        self.user_engine: Callable[[], Awaitable[Engine]] | None = None
        """Gives the engine that plays the simulated user."""
        self._store = store
        self._options = options
        self._defaults = options.request_defaults
        self._attempts: dict[str, dict[str, _CallLog]] = {}
        """By rollout, and then by attempt."""
        self._failed_rounds = 0
        self._last_failure = 0.0
        self._warnings = CallWarnings()
        self._images = ImageValidator(options)

    def use(self, engine: Engine, options: CallOptions | None = None) -> None:
        """From now on this engine answers, under these settings if any are given."""
        self._engine = engine
        if options:
            self._options, self._defaults = options, options.request_defaults
            self._images = ImageValidator(options)

    def waited(self, claim: Claim) -> float:
        """The seconds for which this attempt has had a call in flight."""
        log = self._attempts.get(claim.rollout.id, {}).get(claim.attempt.id)
        return log.waited.seconds if log else 0.0

    def fail(self, error: AGLError) -> None:
        self.failure = error

    def forget(self, rollout_ids: Iterable[str]) -> None:
        for id in rollout_ids:
            self._attempts.pop(id, None)
            self.demonstrations.pop(id, None)
        if not self._attempts:
            self._warnings.rollouts_ended()

    async def answer(self, call: Call, on_delta: OnDelta | None = None) -> Completion:
        logs = self._attempts.setdefault(call.claim.rollout.id, {})
        log = logs.setdefault(call.claim.attempt.id, _CallLog())
        # An agent that goes on asking past max_calls must still time out.
        is_over = max(log.calls, log.user_calls) > self._options.max_calls
        with contextlib.nullcontext() if is_over else log.waited.running():
            if call.agent == SIMULATED_USER and self.user_engine:
                return await self._answer_as_user(call, log, on_delta)
            return await self._answer(call, log, on_delta)

    async def _answer_as_user(
        self, call: Call, log: _CallLog, on_delta: OnDelta | None
    ) -> Completion:
        """It leaves no model span, so nothing can train on it. It keeps its own sampling."""
        log.user_calls += 1
        if log.user_calls > (most := self._options.max_calls):
            message = f"the simulated user has used its {most} model calls (max_calls)"
            raise RequestError(message, "call_limit_exceeded")
        source = f"{call.claim.rollout.sampling.seed}/user/{log.user_calls}"
        seed = int.from_bytes(hashlib.sha256(source.encode()).digest()[:4]) >> 1
        request = dataclasses.replace(
            await self._images.validate(call.request),
            seed=seed if call.seed is None else call.seed,
            agent=SIMULATED_USER,
        )
        return await self._ask(request, on_delta, self.user_engine)

    async def _answer(self, call: Call, log: _CallLog, on_delta: OnDelta | None) -> Completion:
        call.digest = hashlib.sha256(json.dumps(vars(call.request)).encode()).hexdigest()[:32]
        # A retry replaces the earlier try, whose reply may have been stored but never received.
        identity = call.idempotency_key or call.digest
        replaces = log.latest.get(identity) if call.idempotency_key or call.is_retry else None
        log.latest[identity] = call.id
        log.repeats[call.digest] += 1
        log.calls += replaces is None
        self._warnings.asked_for(call.model)
        self._warnings.ignored(call.ignored)
        if replaces:
            await self._record(call, "undelivered", {"call": replaces})
        try:
            if log.calls > (most := self._options.max_calls):
                message = f"this rollout has used its {most} model calls (max_calls)"
                raise RequestError(message, "call_limit_exceeded")
            if self.ends_loops and log.loop.is_stuck(call.request.messages):
                raise RequestError(_STUCK, "call_limit_exceeded")
            request = self._with_overrides(call, log.repeats[call.digest])
            request = await self._images.validate(request)
            call.request = dataclasses.replace(call.request, messages=request.messages)
            demo = self.demonstrations.get(call.claim.rollout.id)
            if not (completion := demo and demo.answer(request, call.id, replaces)):
                completion = await self._complete(request, on_delta)
        except RequestError as error:
            is_too_long = error.code == "context_length_exceeded"
            prompt = refused_prompts.abridged(call.request.messages) if is_too_long else {}
            await self._record(call, "refusal", {"code": error.code, **prompt}, str(error))
            raise
        self.tokens += completion.completion_tokens
        attributes = call.notes | _attributes(request, completion)
        try:
            await self._record(call, "model", log.recent.compact(attributes), span_id=call.id)
        except asyncio.CancelledError:
            await self.undelivered(call)
            raise
        log.recent.remember(call.id, attributes)
        return completion

    async def count_tokens(self, request: ChatRequest) -> int:
        """If the engine cannot count, samples one token, unrecorded, and reads the usage."""
        request = overrides.with_settings(request, self._options, self._defaults)
        request = await self._images.validate(request)
        if isinstance(self._engine, Renders):
            return self._engine.count_tokens(request)
        return (await self._complete(dataclasses.replace(request, max_tokens=1))).prompt_tokens

    async def undelivered(self, call: Call) -> None:
        with contextlib.suppress(StaleAttemptError):
            await self._record(call, "undelivered", {"call": call.id})

    def _with_overrides(self, call: Call, repeat: int) -> ChatRequest:
        request, sampling = call.request, call.claim.rollout.sampling
        # A retried rollout gets the same seed. A new one would favour replies that fail less.
        source = f"{sampling.seed}/1/{call.digest}/{repeat}"
        seed = int.from_bytes(hashlib.sha256(source.encode()).digest()[:4]) >> 1
        request = overrides.with_settings(request, self._options, self._defaults)
        if call.lessons:
            is_raw = bool(request.extra.get("raw_prompt"))
            messages = lessons.added(request.messages, call.lessons, is_raw=is_raw)
            request = dataclasses.replace(request, messages=messages)
        if sampling.temperature is None:
            seed = seed if call.seed is None else call.seed
        else:
            request, own = overrides.at_temperature(request, sampling.temperature)
            why = "give way to the run's sampling (the settings temperature and val_temperature)"
            self._warnings.ignored(own + ["seed"] * (call.seed is not None), why)
        attempt = call.claim.attempt.id
        return dataclasses.replace(request, seed=seed, conversation=attempt, agent=call.agent)

    async def _ask(
        self,
        request: ChatRequest,
        on_delta: OnDelta | None,
        other: Callable[[], Awaitable[Engine]] | None = None,
    ) -> Completion:
        assert self._engine
        started = time.monotonic()
        try:
            engine = await other() if other else self._engine
            completion = await self.meter.complete(engine, request, on_delta)
        except RequestError:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, AGLError) else describe(error)
            logger.debug("The engine failed", exc_info=True)
            if started >= self._last_failure:  # one fault fails every call that is in flight
                self._failed_rounds, self._last_failure = self._failed_rounds + 1, time.monotonic()
            if isinstance(error, UsageError | BudgetError):
                self.failure = error
            elif self._failed_rounds >= _FAILED_ROUNDS:
                self.failure = EngineError(message)
            raise RequestError(message, "engine_error", 502) from error
        self._failed_rounds = 0
        return overrides.normalize(completion, request)

    async def _complete(self, request: ChatRequest, on_delta: OnDelta | None = None) -> Completion:
        completion = await self._ask(request, on_delta)
        self._warnings.ignored(completion.ignored)
        for choice in completion.choices:
            self._warnings.replied(choice)
        if completion.token_error and self.needs_tokens:
            self.failure = EngineError(completion.token_error)
        elif completion.token_error:
            self._warnings.once(f"These calls cannot be trained on: {completion.token_error}")
        return completion

    async def _record(
        self,
        call: Call,
        kind: str,
        attributes: dict[str, Any],
        error: str | None = None,
        span_id: str | None = None,
    ) -> None:
        span = Span(
            id=span_id or secrets.token_hex(8),
            attempt_id=call.claim.attempt.id,
            name="chat",
            kind=kind,
            start=call.start,
            end=time.time(),
            parent_id=call.parent_id,
            agent=call.agent,
            attributes={**attributes, "digest": call.digest},
            error=error and masked_text(error),
        )
        if self._store:  # `agl host` may keep nothing
            spans = await store_span_images(self._store, [span])
            await self._store.add_spans(span.attempt_id, spans)


def _attributes(request: ChatRequest, completion: Completion) -> dict[str, Any]:
    names = ("chat_template_kwargs", "reasoning_effort", "raw_prompt")
    return {
        **{name: value for name, value in vars(completion).items() if name != "ignored"},
        "choices": [vars(choice) | {"logprob_entries": None} for choice in completion.choices],
        "messages": request.messages,
        "tools": request.tools,
        "temperature": request.temperature,
        "template": {name: request.extra[name] for name in names if name in request.extra},
    }
