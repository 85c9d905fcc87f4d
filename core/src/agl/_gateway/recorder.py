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
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from agl._deltas import RecentCalls
from agl._errors import AGLError, EngineError, RequestError, StaleAttemptError, UsageError, describe
from agl._interfaces import Engine, Store
from agl._meter import BudgetError, Meter
from agl._options import CoreOptions
from agl._types import ChatRequest, Claim, Completion, Span

logger = logging.getLogger("agl")

_ENGINE_FAILURES_IN_A_ROW = 3
# These change the distribution in ways that the trainer cannot replay.
_RESHAPING = (
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "top_k",
    "min_p",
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
    """The one that the agent asked for."""
    notes: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    start: float = field(default_factory=time.time)
    digest: str = ""


@dataclass
class _Ledger:
    """What one attempt has asked so far."""

    repeats: Counter[str] = field(default_factory=Counter)
    latest: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    recent: RecentCalls = field(default_factory=RecentCalls)


class Recorder:
    def __init__(self, store: Store, options: CoreOptions, meter: Meter) -> None:
        self.meter = meter
        self.engine: Engine | None = None
        self.needs_tokens = False
        self.failure: AGLError | None = None
        """Set when no further call can be of use: the run should stop."""
        self.tokens = 0
        self._store = store
        self._max_tokens = options.max_tokens
        self._max_calls = options.max_calls
        self._ledgers: dict[str, dict[str, _Ledger]] = {}
        """By rollout, and then by attempt."""
        self._engine_failures = 0
        self._warned: set[str] = set()
        self._first_model: str | None = None

    def fail(self, error: AGLError) -> None:
        self.failure = error

    def forget(self, rollout_ids: Iterable[str]) -> None:
        for id in rollout_ids:
            self._ledgers.pop(id, None)
        if not self._ledgers:
            self._first_model = None

    async def answer(self, call: Call) -> Completion:
        call.digest = hashlib.sha256(json.dumps(vars(call.request)).encode()).hexdigest()[:32]
        ledgers = self._ledgers.setdefault(call.claim.rollout.id, {})
        ledger = ledgers.setdefault(call.claim.attempt.id, _Ledger())
        # The reply to an earlier try may have been written just as the client gave up on it.
        identity = call.idempotency_key or call.digest
        replaces = ledger.latest.get(identity) if call.idempotency_key or call.is_retry else None
        ledger.latest[identity] = call.id
        ledger.repeats[call.digest] += 1
        ledger.calls += replaces is None
        self._note_model(call.model)
        if replaces:
            await self._record(call, "undelivered", {"call": replaces})
        try:
            if ledger.calls > self._max_calls:
                message = f"this rollout has used its {self._max_calls} model calls (max_calls)"
                raise RequestError(message, "call_limit_exceeded")
            request = self._under_rules(call, ledger.repeats[call.digest])
            completion = await self._complete(request)
        except RequestError as error:
            await self._record(call, "refusal", {"code": error.code}, str(error))
            raise
        self.tokens += completion.completion_tokens
        attributes = {
            **call.notes,
            **vars(completion),
            "choices": [vars(choice) for choice in completion.choices],
            "messages": request.messages,
            "tools": request.tools,
            "temperature": request.temperature,
        }
        try:
            await self._record(call, "model", ledger.recent.compact(attributes), span_id=call.id)
        except asyncio.CancelledError:
            await self.undelivered(call)
            raise
        ledger.recent.remember(call.id, attributes)
        return completion

    async def undelivered(self, call: Call) -> None:
        with contextlib.suppress(StaleAttemptError):
            await self._record(call, "undelivered", {"call": call.id})

    def _under_rules(self, call: Call, repeat: int) -> ChatRequest:
        request, sampling = call.request, call.claim.rollout.sampling
        source = f"{sampling.seed}/{call.claim.attempt.number}/{call.digest}/{repeat}"
        seed = int.from_bytes(hashlib.sha256(source.encode()).digest()[:4]) >> 1
        limits = [limit for limit in (request.max_tokens, self._max_tokens) if limit]
        request = dataclasses.replace(
            request,
            max_tokens=min(limits, default=None),
            conversation=call.claim.attempt.id,
            agent=call.agent,
        )
        if sampling.temperature is None:
            return dataclasses.replace(request, seed=seed if call.seed is None else call.seed)
        if (
            request.temperature not in (None, sampling.temperature)
            or request.top_p not in (None, 1)
            or any(request.extra.get(key) for key in _RESHAPING)
        ):
            self._warn_once(
                "The agent's own sampling settings give way to the run's "
                "(the settings temperature and val_temperature)."
            )
        extra = {key: value for key, value in request.extra.items() if key not in _RESHAPING}
        return dataclasses.replace(
            request, temperature=sampling.temperature, top_p=1.0, seed=seed, extra=extra
        )

    async def _complete(self, request: ChatRequest) -> Completion:
        assert self.engine
        try:
            completion = await self.meter.complete(self.engine, request)
        except RequestError:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, AGLError) else describe(error)
            logger.debug("The engine failed", exc_info=True)
            self._engine_failures += 1
            if isinstance(error, UsageError | BudgetError):
                self.failure = error
            elif self._engine_failures >= _ENGINE_FAILURES_IN_A_ROW:
                self.failure = EngineError(message)
            raise RequestError(message, "engine_error", 502) from error
        self._engine_failures = 0
        if completion.token_error and self.needs_tokens:
            self.failure = EngineError(completion.token_error)
        elif completion.token_error:
            self._warn_once(f"These calls cannot be trained on: {completion.token_error}")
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
            error=error,
        )
        await self._store.add_spans(span.attempt_id, [span])

    def _note_model(self, model: str | None) -> None:
        self._first_model = self._first_model or model
        if model and model != self._first_model:
            self._warn_once(
                "The agent asks for several models, and this run's model answers for them all. "
                "To keep one apart, such as a judge, give its client a base_url."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)
