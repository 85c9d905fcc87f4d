"""Runs an adapter's sample agents as real rollouts, against a model that the task's text steers."""

import asyncio
import contextlib
import inspect
import json
import random
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import agl
from agl.plugin import (
    ChatRequest,
    EngineSpec,
    Message,
    Options,
    RequestError,
    ScriptedEngine,
    Span,
    Trajectory,
    read_run,
)
from agl_conformance._rules import Broken, Subject, expect

CONCURRENT_ROLLOUTS = 50
CASE = re.compile(r"case-\d+-[a-z]+")
REFUSAL = "the scripted model refuses"
TOOL_FAULT = "the scripted tool fails"
FINAL_TOOL = "final_answer"
"""Where a framework offers this tool, calling it is the only way to answer."""


class CaseEngine(ScriptedEngine):
    """Calls the first tool on offer once, and then answers with the name of the case."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        self._waiting: set[str] = set()
        self._all_here = asyncio.Event()

    async def reply(self, request: ChatRequest, draws: random.Random) -> Message:
        if not (cases := CASE.findall(json.dumps(request.messages))):
            raise RequestError("the sample agent did not pass its text on to the model")
        if (case := cases[0]).endswith("refused"):
            raise RequestError(REFUSAL)
        if case.endswith("crowd"):
            await self._gather(case)
        tools = {tool["function"]["name"]: tool for tool in request.tools}
        final, call_id = tools.pop(FINAL_TOOL, None), f"call_{secrets.token_hex(6)}"
        after_a_call = "assistant" if final else "tool"  # smolagents gives results as a user's
        if tools and not any(message["role"] == after_a_call for message in request.messages):
            return self.calling(next(iter(tools.values())), case, call_id)
        text = f"Reply {secrets.token_hex(4)} to {case}."
        return (
            self.calling(final, text, call_id) if final else {"role": "assistant", "content": text}
        )

    async def _gather(self, case: str) -> None:
        """Holds the first calls, so that the rollouts overlap whatever the machine's speed."""
        self._waiting.add(case)
        if len(self._waiting) < CONCURRENT_ROLLOUTS:
            with contextlib.suppress(TimeoutError):  # a framework may run fewer at once
                await asyncio.wait_for(self._all_here.wait(), 10)
        self._all_here.set()


def lookup(key: str) -> str:
    """Look up a key."""
    agl.emit_message(key)
    if key.endswith("faulty"):
        raise ValueError(TOOL_FAULT)
    return f"The value of {key} is 42."


@dataclass(frozen=True)
class SampleRun:
    trajectory: Trajectory

    @property
    def case(self) -> str:
        return self.trajectory.rollout.task["case"]

    @property
    def names(self) -> list[str | None]:
        return [triplet.agent for triplet in self.trajectory.triplets]

    @property
    def returned(self) -> str:
        return str(self.spans("object")[-1].attributes["object"])

    def spans(self, kind: str) -> list[Span]:
        found = (s for s in self.trajectory.spans if s.kind == kind and s.name != FINAL_TOOL)
        return sorted(found, key=lambda span: span.start)

    def nearest(self, span: Span, *kinds: str) -> Span | None:
        """The closest span of these kinds above this one."""
        by_id = {each.id: each for each in self.trajectory.spans}
        above = by_id.get(span.parent_id or "")
        return above if above is None or above.kind in kinds else self.nearest(above, *kinds)


def sample(subject: Subject, name: str) -> Callable[..., Any]:
    if not callable(function := getattr(subject.kit, name, None)):
        raise Broken(
            f"the kit has no `{name}`: add it, or give this rule a reason in `unsupported`"
        )
    return function


def run_samples(
    subject: Subject,
    samples: Sequence[str],
    mode: str = "plain",
    *,
    client: Any = None,
    installed: bool = True,
) -> list[SampleRun]:
    """One rollout of each sample, all at once. With no `client`, each connects for itself."""
    functions = {name: sample(subject, name) for name in ("connect", *samples)}

    def finish(returned: Any) -> float:
        agl.emit_object(returned)
        return 1.0

    async def finish_later(returned: Awaitable[Any]) -> float:
        return finish(await returned)

    def agent(task: dict[str, Any]) -> Any:
        arguments = [client or functions["connect"](), f"Please deal with {task['case']}."]
        tools = [lookup] if task["sample"] == "use_tool" else []
        returned = functions[task["sample"]](*arguments, *tools)
        return (finish_later if inspect.isawaitable(returned) else finish)(returned)

    run = subject.folder / secrets.token_hex(4)
    trainer = agl.Trainer(
        model="scripted",
        engine=f"{__name__}:CaseEngine",
        adapters=[subject.name] if installed else [],
        run=run,
        attempts=1,
        timeout=120,
        max_calls=12,
        **subject.settings,
    )
    trainer.evaluate(
        agent, [{"sample": s, "case": f"case-{n}-{mode}"} for n, s in enumerate(samples)]
    )
    return [SampleRun(trajectory) for trajectory in asyncio.run(read_run(run))]


def succeeded(rollouts: Sequence[SampleRun]) -> Iterator[SampleRun]:
    for run in rollouts:
        rollout = run.trajectory.rollout
        error = (rollout.error or "").partition("\n")[0]
        expect(rollout.reward is not None, f"`{rollout.task['sample']}` failed with {error}")
        yield run
