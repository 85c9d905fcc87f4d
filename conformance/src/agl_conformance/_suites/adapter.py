"""The rules for an adapter. Its kit holds the sample agents."""

import json

from agl.plugin import ScriptedEngine
from agl_conformance._rules import Subject, Suite, expect, expect_equal
from agl_conformance._suites.sample_runs import (
    CASE,
    CONCURRENT_ROLLOUTS,
    SampleRun,
    run_samples,
    sample,
    succeeded,
)

suite = Suite()

_CALLERS = {"team": ["writer", "critic"], "use_tool": ["writer", "writer"]}
_CONTEXT = "keep the current span in a ContextVar or in the framework's own context"


def _one(subject: Subject, name: str, mode: str = "plain") -> SampleRun:
    (run,) = succeeded(run_samples(subject, [name], mode))
    return run


def _expect_captured(run: SampleRun) -> None:
    calls = run.trajectory.triplets
    wanted = _CALLERS.get(run.trajectory.rollout.task["sample"], ["writer"])
    expect_equal(len(calls), len(wanted), "the number of calls captured")
    sampled = ScriptedEngine.decode(calls[-1].response_ids)
    if sampled.startswith("["):  # a call of the final tool
        (sampled,) = json.loads(json.loads(sampled)[0]["function"]["arguments"]).values()
    expect(sampled in run.returned, f"the agent got {run.returned!r}, not {sampled!r}")


def _expect_named(run: SampleRun) -> None:
    _expect_captured(run)
    wanted = _CALLERS.get(run.trajectory.rollout.task["sample"], ["writer"])
    expect_equal(run.names, wanted, "the agents of the calls")


def _expect_ended(run: SampleRun, kind: str) -> None:
    for span in run.spans(kind):
        expect(not span.attributes.get("unfinished"), f"the {kind} span {span.name!r} never ended")


def _expect_tool(run: SampleRun) -> None:
    tools = run.spans("tool")
    names = [tool.name for tool in tools]
    expect(len(names) == 1 and "lookup" in names[0], f"expected one tool span, lookup, got {names}")
    _expect_ended(run, "tool")


def _expect_tool_nested(run: SampleRun) -> None:
    _expect_tool(run)
    (tool,), (inside,) = run.spans("tool"), run.spans("message")
    expect(run.nearest(tool, "agent"), "the tool span has no agent span above it")
    expect(run.nearest(inside, "tool"), "what the tool emitted is not under its span")
    after = run.spans("model")[-1]
    expect(not run.nearest(after, "tool"), "the call that follows the tool is under its span")


@suite.rule(fix="Call the model through an OpenAI or Anthropic client with no base URL, once.")
def capture(subject: Subject) -> None:
    """Each call is captured once, with the tokens that the agent received."""
    _expect_captured(_one(subject, "answer"))


@suite.rule(fix='Start each turn with start_span(name, "agent", agent=name), and make it current.')
def sync(subject: Subject) -> None:
    """A synchronous agent's calls bear its name."""
    _expect_named(_one(subject, "answer"))


@suite.rule(fix="Hook the framework's async path too, and keep the span open until it is awaited.")
def async_(subject: Subject) -> None:
    """An asynchronous agent's calls bear its name."""
    _expect_named(_one(subject, "answer_async"))


@suite.rule(fix="Keep the span current until the stream is used up.", optional=True)
def streaming(subject: Subject) -> None:
    """A streamed call is captured and named."""
    run = _one(subject, "stream")
    _expect_named(run)
    _expect_ended(run, "agent")


@suite.rule(fix="Give each turn a span that names its own agent.", optional=True)
def agent_names(subject: Subject) -> None:
    """In a team, each call bears the name of the agent that made it."""
    _expect_named(_one(subject, "team"))


@suite.rule(fix='Start one span of kind "agent" for each turn, and end it when the turn ends.')
def agent_spans(subject: Subject) -> None:
    """A turn is one finished agent span, with its calls under it."""
    run = _one(subject, "answer")
    turns = [span for span in run.spans("agent") if span.agent == "writer"]
    expect_equal(len(turns), 1, "the number of agent spans for writer")
    above = [run.nearest(call, "agent") for call in run.spans("model")]
    expect(above == turns, "the call is not under its agent's span")
    _expect_ended(run, "agent")
    expect(not turns[0].error, f"the turn succeeded, yet its span has the error {turns[0].error}")


@suite.rule(fix='Start a span of kind "tool", named for the tool, and end it.', optional=True)
def tool_spans(subject: Subject) -> None:
    """A tool call is one finished tool span, and the calls around it keep their agent."""
    run = _one(subject, "use_tool")
    _expect_tool(run)
    _expect_named(run)


@suite.rule(fix="Make the tool's span current while the tool runs, and no longer.", optional=True)
def tool_parents(subject: Subject) -> None:
    """A tool's span is under an agent's, and what the tool does is under it."""
    _expect_tool_nested(_one(subject, "use_tool"))


@suite.rule(fix="End the span with the exception, and let the exception pass.")
def model_errors(subject: Subject) -> None:
    """A failed call fails the attempt, and marks its agent's span."""
    for run in run_samples(subject, ["answer", "answer_async"], "refused"):
        rollout = run.trajectory.rollout
        expect_equal(rollout.reason, "agent_error", f"how `{rollout.task['sample']}` ended")
        expect(run.spans("refusal"), "the call never reached the model")
        expect(any(span.error for span in run.spans("agent")), "no agent span has the error")
        _expect_ended(run, "agent")


@suite.rule(fix="Pass the tool's exception to its span's `end`.", optional=True)
def tool_errors(subject: Subject) -> None:
    """A tool that raises marks its span, even if the framework catches the error."""
    (run,) = run_samples(subject, ["use_tool"], "faulty")
    tools = run.spans("tool")
    expect(tools and all(tool.error for tool in tools), "the tool's span has no error")


@suite.rule(fix="Hook the calls and not the constructors: agents exist before `install` runs.")
def import_time(subject: Subject) -> None:
    """What was built before the adapter was installed serves one rollout after another."""
    for name in ("answer", "answer_async"):
        client = sample(subject, "connect")()
        for _ in range(2):
            _expect_named(*succeeded(run_samples(subject, [name], client=client)))


@suite.rule(fix=f"Never use a global or a thread-local: {_CONTEXT}.")
def isolation(subject: Subject) -> None:
    """Fifty rollouts at once each keep their own calls, names and tools."""
    names = ["answer", "answer_async"]
    names += [name for name in ("team", "use_tool", "stream") if hasattr(subject.kit, name)]
    crowd = [names[index % len(names)] for index in range(CONCURRENT_ROLLOUTS)]
    for run in succeeded(run_samples(subject, crowd, "crowd", client=sample(subject, "connect")())):
        _expect_named(run)
        texts = [ScriptedEngine.decode(call.prompt_ids) for call in run.trajectory.triplets]
        texts += [span.attributes["message"] for span in run.spans("message")]
        expect_equal(set(CASE.findall(" ".join(texts))), {run.case}, "the tasks in one trace")
        if run.trajectory.rollout.task["sample"] == "use_tool":
            _expect_tool_nested(run)


@suite.rule(fix="Undo in `uninstall` all that `install` did. Switch off what cannot be removed.")
def uninstall(subject: Subject) -> None:
    """Uninstalled, it leaves no trace. Installed again, it traces nothing twice."""
    name = "use_tool" if hasattr(subject.kit, "use_tool") else "answer"

    def traced(installed: bool) -> list[str]:
        (run,) = succeeded(run_samples(subject, [name], installed=installed))
        _expect_captured(run)
        return [span.name for kind in ("agent", "tool") for span in run.spans(kind)]

    first, without, again = traced(True), traced(False), traced(True)
    expect_equal(without, getattr(subject.kit, "own_spans", []), "the spans after uninstall")
    expect_equal(again, first, "the spans after a second install")
