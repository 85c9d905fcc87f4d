"""One attempt: run the agent, ship its spans, and report how it ended."""

import asyncio
import contextlib
import dataclasses

from agl._errors import StaleAttemptError
from agl._interfaces import Store
from agl._rewards import judge
from agl._runner.calling import Agent, AgentError
from agl._tracing import Trace, redact
from agl._types import EXHAUSTED, LLM, Claim, Outcome, PromptTemplate

_FLUSH_SECONDS = 0.5
_MAX_ERROR = 100_000


async def run_attempt(
    store: Store, agent: Agent, gateway: str, traces: dict[str, Trace], claim: Claim
) -> None:
    """While it runs, `traces` holds its trace under its key."""
    rollout, attempt_id = claim.rollout, claim.attempt.id
    resources = {
        name: await store.resource(rollout.run, name, version)
        for name, version in rollout.resources.items()
    }
    prompts = {name: PromptTemplate(r.value) for name, r in resources.items() if r.kind == "prompt"}
    trace = traces[claim.key] = Trace(attempt_id, LLM(gateway, claim.key, resources["llm"].value))
    running = asyncio.create_task(_outcome(store, agent, claim, trace, prompts))
    try:
        with contextlib.suppress(StaleAttemptError):  # another attempt has taken over
            done = False
            while not done:
                done = bool((await asyncio.wait([running], timeout=_FLUSH_SECONDS))[0])
                if spans := trace.take(close=done):
                    await store.add_spans(attempt_id, spans)
            outcome = await _gateway_verdict(store, attempt_id) or running.result()
            error = outcome.error and redact(outcome.error, claim.key)[:_MAX_ERROR]
            await store.finish(attempt_id, dataclasses.replace(outcome, error=error))
    finally:
        traces.pop(claim.key).take(close=True)
        running.cancel()
        await asyncio.wait([running])


async def _outcome(
    store: Store, agent: Agent, claim: Claim, trace: Trace, prompts: dict[str, PromptTemplate]
) -> Outcome:
    try:
        async with asyncio.timeout(claim.rollout.timeout):
            returned = await agent.run(claim.rollout, trace, prompts)
    except TimeoutError:
        error = f"no result within {claim.rollout.timeout:g} s; raise --timeout if it needs more"
        return Outcome(reason="timeout", error=error, retry=True)
    except AgentError as error:
        return Outcome(reason="agent_error", error=str(error), retry=True)
    sent = await store.spans(claim.attempt.id, "reward") if agent.is_command else []
    # Those that came over OTLP, whose values are as they were sent.
    reported = [
        (span.attributes["agl.reward"], span.attributes["agent"])
        for span in sorted(sent, key=lambda span: span.end)
        if "agl.reward" in span.attributes
    ]
    return judge(returned, [*reported, *trace.rewards])


async def _gateway_verdict(store: Store, attempt_id: str) -> Outcome | None:
    """A refused call that the agent never made good decides the attempt, even if it was caught."""
    refusals = await store.spans(attempt_id, "refusal")
    answered = await store.spans(attempt_id, "model") if refusals else []
    for refusal in refusals:
        code = refusal.attributes["code"]
        later = [call.attributes["digest"] for call in answered if call.start >= refusal.start]
        if code == "engine_error" and refusal.attributes["digest"] not in later:
            return Outcome(reason=code, error=refusal.error, retry=True)
        if code in EXHAUSTED and not later:
            return Outcome(reason=code, error=refusal.error)
    return None
