"""One attempt: run the agent, ship its spans, and report how it ended."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
import time

from agl._contracts.chat import LLM
from agl._contracts.earnings import EXHAUSTED
from agl._contracts.errors import RequestError, StaleAttemptError
from agl._contracts.images import load_images, store_span_images
from agl._contracts.outcomes import Emitted, failure, outcome_of
from agl._contracts.prompts import PromptTemplate
from agl._contracts.rollouts import ATTEMPTS, JUDGE, RUNNER_FAILURES, Claim, Outcome
from agl._contracts.store import RunnerStore
from agl._contracts.trajectories import Span
from agl._contracts.triplets import delivered
from agl._runner.agent import ALARM_ADVICE, Agent
from agl._runner.command import AgentError
from agl._runner.deadline import ends_in_time
from agl._runner.transient import back_off
from agl._runner.watchdog import kill_trees
from agl._tracing.spans import Trace, redact, warnings

_FLUSH_SECONDS = 0.5
_MAX_ERROR = 100_000


async def run_attempt(
    store: RunnerStore, agent: Agent, gateway: str, traces: dict[str, Trace], claim: Claim
) -> None:
    """While it runs, `traces` holds its trace under its key."""
    task = await load_images(store, claim.rollout.task, shared=False)
    rollout, attempt_id = dataclasses.replace(claim.rollout, task=task), claim.attempt.id
    claim = dataclasses.replace(claim, rollout=rollout)
    resources = {
        name: await store.resource(rollout.run, name, version)
        for name, version in rollout.resources.items()
    }
    prompts = {name: PromptTemplate(r.value) for name, r in resources.items() if r.kind == "prompt"}
    trace = traces[claim.key] = Trace(attempt_id, LLM(gateway, claim.key, resources["llm"].value))
    running = asyncio.create_task(_outcome(store, agent, claim, trace, prompts))
    try:
        with contextlib.suppress(StaleAttemptError):  # another attempt has taken over
            try:
                done = False
                while not done:
                    done = bool((await asyncio.wait([running], timeout=_FLUSH_SECONDS))[0])
                    spans = trace.take(close=done)
                    if done and not running.result().retry:
                        spans += _warnings(attempt_id)
                    if spans:
                        await store.add_spans(attempt_id, await store_span_images(store, spans))
                outcome = (
                    await _refusal_outcome(store, attempt_id, trace.rewards) or running.result()
                )
            except RequestError as error:
                outcome = failure("policy", "span_too_large", f"{error}: emit less at once")
            await finish(store, claim, outcome)
    finally:
        traces.pop(claim.key).take(close=True)
        running.cancel()
        await asyncio.wait([running])


async def finish(store: RunnerStore, claim: Claim, outcome: Outcome) -> None:
    """Reports how the attempt ended, once it is known whose fault a failure was."""
    earned = outcome.earnings
    if earned and earned.fault == "policy" and outcome.reason not in EXHAUSTED:
        if await _had_a_reply(store, claim):
            # Another try would sample again, and hide the reply that caused it.
            outcome = dataclasses.replace(outcome, retry=False)
        else:
            outcome = dataclasses.replace(
                outcome, earnings=dataclasses.replace(earned, fault="world")
            )
    if outcome.retry and outcome.reason not in RUNNER_FAILURES:
        is_transient = bool(earned and earned.fault == "world" and outcome.reason == "agent_error")
        outcome = dataclasses.replace(outcome, retry=await _may_retry(store, claim, is_transient))
    error = outcome.error and redact(outcome.error, claim.key)[:_MAX_ERROR]
    await store.finish(claim.attempt.id, dataclasses.replace(outcome, error=error))


async def _had_a_reply(store: RunnerStore, claim: Claim) -> bool:
    kinds = ("model", "undelivered")
    return bool(delivered([s for kind in kinds for s in await store.spans(claim.attempt.id, kind)]))


async def _may_retry(store: RunnerStore, claim: Claim, is_transient: bool) -> bool:
    """Runner failures, which another task may cause, do not count against `attempts`."""
    rollout = claim.rollout
    try:
        allowed = json.loads(
            (await store.resource(rollout.run, ATTEMPTS, rollout.max_attempts)).value
        )
    except KeyError:  # no limits are stored, so `max_attempts` is the only one
        return True
    used = sum(each.reason not in RUNNER_FAILURES for each in await store.attempts(rollout.id))
    if (may := used < allowed[is_transient]) and is_transient:
        await back_off(used)
    return may


def _warnings(attempt_id: str) -> list[Span]:
    found, now = [], time.time()
    while warnings:
        found.append(Span(secrets.token_hex(8), attempt_id, warnings.pop(), "warning", now, now))
    return found


async def _outcome(
    store: RunnerStore, agent: Agent, claim: Claim, trace: Trace, prompts: dict[str, PromptTemplate]
) -> Outcome:
    blocked_before, limit = agent.blocked, claim.rollout.timeout
    working = asyncio.create_task(agent.run(claim.rollout, trace, prompts))
    try:
        in_time = await ends_in_time(working, limit, trace.llm)
    finally:
        blocked = agent.blocked - blocked_before
        if working.cancel():
            kill_trees([child.pid for child in trace.children if child.returncode is None])
            await asyncio.wait([working])
    raised = working.exception() if in_time else None
    problem = None
    if trace.needs_main_thread:
        problem = ALARM_ADVICE
    elif raised and agent.out_of_resources:
        problem = "a runner ran out of memory, files or threads, and was replaced"
    elif not in_time and blocked > limit / 10:
        problem = "an async agent blocked the event loop that its rollouts share"
    if problem and agent.shares_process:
        return failure("world", "runner_unfit", problem, retry=True)
    if trace.needs_main_thread:  # a checker may have caught the error, and scored a silent 0
        id, now = secrets.token_hex(8), time.time()
        trace.add(Span(id, trace.attempt_id, "alarm", "fatal", now, now, error=problem), wait=False)
        return failure("world", "runner_unfit", problem)
    if not in_time:
        error = f"no result within {limit:g} s, besides its model calls; raise --timeout if need be"
        return failure("policy", "timeout", error, trace.rewards, retry=True)
    if isinstance(raised, AgentError):
        fault = "world" if raised.is_transient else "policy"
        return failure(fault, "agent_error", str(raised), trace.rewards, retry=True)
    returned = working.result()
    sent = await store.spans(claim.attempt.id, "reward") if agent.is_command else []
    # Rewards that the program sent over OTLP. They have not been checked yet.
    reported = [
        (span.attributes["agl.reward"], span.attributes["agent"])
        for span in sorted(sent, key=lambda span: span.end)
        if "agl.reward" in span.attributes
    ]
    outcome = outcome_of(returned, emitted := [*reported, *trace.rewards])
    is_judged = JUDGE in claim.rollout.resources
    return outcome_of(0.0, emitted) if outcome.reason and is_judged else outcome


async def _refusal_outcome(store: RunnerStore, attempt_id: str, emitted: Emitted) -> Outcome | None:
    """A refused call fails the attempt, even if the agent caught it, unless a retry succeeded."""
    refusals = await store.spans(attempt_id, "refusal")
    answered = await store.spans(attempt_id, "model") if refusals else []
    for refusal in refusals:
        code = refusal.attributes["code"]
        later = [call.attributes["digest"] for call in answered if call.start >= refusal.start]
        if code == "engine_error" and refusal.attributes["digest"] not in later:
            return failure("world", code, refusal.error, retry=True)
        if code in EXHAUSTED and not later:
            return failure("policy", code, refusal.error, emitted)
    return None
