"""The rules for an adapter. Its kit holds the sample agents."""

from agl.plugin import ScriptedEngine
from agl_conformance._rules import Subject, Suite, expect, expect_equal
from agl_conformance._suites.stage import CASE, CROWD, Played, play, sample, succeeded

suite = Suite()

_CALLERS = {"team": ["writer", "critic"], "use_tool": ["writer", "writer"]}
_CONTEXT = "keep the current span in a ContextVar or in the framework's own context"


def _one(subject: Subject, name: str, mode: str = "plain") -> Played:
    (played,) = succeeded(play(subject, [name], mode))
    return played


def _expect_captured(played: Played) -> None:
    calls = played.trajectory.triplets
    wanted = _CALLERS.get(played.trajectory.rollout.task["sample"], ["writer"])
    expect_equal(len(calls), len(wanted), "the number of calls captured")
    sampled = ScriptedEngine.decode(calls[-1].response_ids)
    expect(sampled in played.returned, f"the agent got {played.returned!r}, not {sampled!r}")


def _expect_named(played: Played) -> None:
    _expect_captured(played)
    wanted = _CALLERS.get(played.trajectory.rollout.task["sample"], ["writer"])
    expect_equal(played.names, wanted, "the agents of the calls")


def _expect_ended(played: Played, kind: str) -> None:
    for span in played.spans(kind):
        expect(not span.attributes.get("unfinished"), f"the {kind} span {span.name!r} never ended")


def _expect_tool(played: Played) -> None:
    tools = played.spans("tool")
    names = [tool.name for tool in tools]
    expect(len(names) == 1 and "lookup" in names[0], f"expected one tool span, lookup, got {names}")
    _expect_ended(played, "tool")


def _expect_tool_nested(played: Played) -> None:
    _expect_tool(played)
    (tool,), (inside,) = played.spans("tool"), played.spans("message")
    expect(played.nearest(tool, "agent"), "the tool span has no agent span above it")
    expect(played.nearest(inside, "tool"), "what the tool emitted is not under its span")
    after = played.spans("model")[-1]
    expect(not played.nearest(after, "tool"), "the call that follows the tool is under its span")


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
    played = _one(subject, "stream")
    _expect_named(played)
    _expect_ended(played, "agent")


@suite.rule(fix="Give each turn a span that names its own agent.", optional=True)
def agent_names(subject: Subject) -> None:
    """In a team, each call bears the name of the agent that made it."""
    _expect_named(_one(subject, "team"))


@suite.rule(fix='Start one span of kind "agent" for each turn, and end it when the turn ends.')
def agent_spans(subject: Subject) -> None:
    """A turn is one finished agent span, with its calls under it."""
    played = _one(subject, "answer")
    turns = [span for span in played.spans("agent") if span.agent == "writer"]
    expect_equal(len(turns), 1, "the number of agent spans for writer")
    above = [played.nearest(call, "agent") for call in played.spans("model")]
    expect(above == turns, "the call is not under its agent's span")
    _expect_ended(played, "agent")
    expect(not turns[0].error, f"the turn succeeded, yet its span has the error {turns[0].error}")


@suite.rule(fix='Start a span of kind "tool", named for the tool, and end it.', optional=True)
def tool_spans(subject: Subject) -> None:
    """A tool call is one finished tool span, and the calls around it keep their agent."""
    played = _one(subject, "use_tool")
    _expect_tool(played)
    _expect_named(played)


@suite.rule(fix="Make the tool's span current while the tool runs, and no longer.", optional=True)
def tool_parents(subject: Subject) -> None:
    """A tool's span is under an agent's, and what the tool does is under it."""
    _expect_tool_nested(_one(subject, "use_tool"))


@suite.rule(fix="End the span with the exception, and let the exception pass.")
def model_errors(subject: Subject) -> None:
    """A failed call fails the attempt, and marks its agent's span."""
    for played in play(subject, ["answer", "answer_async"], "refused"):
        rollout = played.trajectory.rollout
        expect_equal(rollout.reason, "agent_error", f"how `{rollout.task['sample']}` ended")
        expect(played.spans("refusal"), "the call never reached the model")
        expect(any(span.error for span in played.spans("agent")), "no agent span has the error")
        _expect_ended(played, "agent")


@suite.rule(fix="Pass the tool's exception to its span's `end`.", optional=True)
def tool_errors(subject: Subject) -> None:
    """A tool that raises marks its span, even if the framework catches the error."""
    (played,) = play(subject, ["use_tool"], "faulty")
    tools = played.spans("tool")
    expect(tools and all(tool.error for tool in tools), "the tool's span has no error")


@suite.rule(fix="Hook the calls and not the constructors: agents exist before `install` runs.")
def import_time(subject: Subject) -> None:
    """What was built before the adapter was installed serves one rollout after another."""
    for name in ("answer", "answer_async"):
        client = sample(subject, "connect")()
        for _ in range(2):
            _expect_named(*succeeded(play(subject, [name], client=client)))


@suite.rule(fix=f"Never use a global or a thread-local: {_CONTEXT}.")
def isolation(subject: Subject) -> None:
    """Fifty rollouts at once each keep their own calls, names and tools."""
    names = ["answer", "answer_async"]
    names += [name for name in ("team", "use_tool", "stream") if hasattr(subject.kit, name)]
    crowd = [names[index % len(names)] for index in range(CROWD)]
    for played in succeeded(play(subject, crowd, "crowd", client=sample(subject, "connect")())):
        _expect_named(played)
        texts = [ScriptedEngine.decode(call.prompt_ids) for call in played.trajectory.triplets]
        texts += [span.attributes["message"] for span in played.spans("message")]
        expect_equal(set(CASE.findall(" ".join(texts))), {played.case}, "the tasks in one trace")
        if played.trajectory.rollout.task["sample"] == "use_tool":
            _expect_tool_nested(played)


@suite.rule(fix="Undo in `uninstall` all that `install` did. Switch off what cannot be removed.")
def uninstall(subject: Subject) -> None:
    """Uninstalled, it leaves no trace. Installed again, it traces nothing twice."""
    name = "use_tool" if hasattr(subject.kit, "use_tool") else "answer"

    def traced(installed: bool) -> list[str]:
        (played,) = succeeded(play(subject, [name], installed=installed))
        _expect_captured(played)
        return [span.name for kind in ("agent", "tool") for span in played.spans(kind)]

    first, without, again = traced(True), traced(False), traced(True)
    expect_equal(without, getattr(subject.kit, "own_spans", []), "the spans after uninstall")
    expect_equal(again, first, "the spans after a second install")
