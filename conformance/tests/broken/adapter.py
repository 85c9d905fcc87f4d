"""Adapters for the toy framework: a sound one, and one that breaks each rule."""

import contextlib
from contextvars import ContextVar

from agl._tracing.patching import patched
from agl.plugin import start_span, traced
from broken.toy import Bot, Clients

left_behind = contextlib.ExitStack()


class Sound:
    conformance = "broken.toy"
    turns = ("run", "run_async", "stream")

    def name(self, bot):
        return bot.name

    def tools(self):
        return traced(Bot, "use", "tool", lambda bot: "lookup")

    def more(self):
        return contextlib.nullcontext()

    def install(self):
        self.undo = contextlib.ExitStack()
        for method in self.turns:
            self.undo.enter_context(traced(Bot, method, "agent", self.name))
        self.undo.enter_context(self.tools())
        self.undo.enter_context(self.more())

    def uninstall(self):
        self.undo.close()

    def current_span(self):
        return None


class Capture(Sound):
    seen = "calls captured: expected 1, got 2"

    def more(self):
        return patched(Bot, "ask", lambda ask, *args: ask(*args) and ask(*args))


class Sync(Sound):
    seen = "got [None]"
    turns = ("run_async", "stream")


class Async(Sound):
    seen = "got [None]"
    turns = ("run", "stream")


class Streaming(Sound):
    seen = "got [None]"
    turns = ("run", "run_async")


class AgentNames(Sound):
    seen = "got ['writer', 'writer']"

    def name(self, bot):
        return "writer"


class AgentSpans(Sound):
    seen = "never ended"
    turns = ()
    span = ContextVar("span", default=None)

    def more(self):
        def around(run, bot, text):
            self.span.set(start_span(bot.name, "agent", agent=bot.name))
            return run(bot, text)

        return patched(Bot, "run", around)

    def current_span(self):
        return self.span.get()


class ToolSpans(Sound):
    seen = "expected one tool span"
    tools = Sound.more


class ToolParents(Sound):
    seen = "not under its span"

    def tools(self):
        def around(use, bot, key):
            span = start_span("lookup", "tool")
            try:
                return use(bot, key)
            finally:
                span.end()

        return patched(Bot, "use", around)


class ToolErrors(ToolParents):
    seen = "has no error"


class ModelErrors(Sound):
    seen = "expected 'agent_error', got None"

    def more(self):
        def around(run, bot, text):
            with contextlib.suppress(Exception):
                return run(bot, text)

        return patched(Bot, "run", around)


class ImportTime(Sound):
    seen = "got [None]"

    def more(self):
        def around(construct, clients):
            construct(clients)
            clients.traced = True

        return patched(Clients, "__init__", around)

    def name(self, bot):
        return hasattr(bot.clients, "traced") and bot.name


class Isolation(Sound):
    """Its current span is shared by every thread."""

    seen = "the agents of the calls"
    turns = ("run_async", "stream")
    span = None

    def more(self):
        def around(run, bot, text):
            span = self.span = start_span(bot.name, "agent", agent=bot.name)
            try:
                return run(bot, text)
            finally:
                span.end()
                self.span = None

        return patched(Bot, "run", around)

    def current_span(self):
        return self.span


class Uninstall(Sound):
    seen = "the spans after uninstall"

    def uninstall(self):
        left_behind.push(self.undo)
