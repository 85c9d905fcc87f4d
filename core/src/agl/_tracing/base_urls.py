"""Records whether each client's base URL was passed explicitly or came from the environment.

It starts with `import agl`, since clients are built before any run. It changes no call.
"""

import functools
import sys
from typing import Any, Literal

import wrapt

Origin = Literal["default", "chosen", "passed on", "unknown"]
CLIENTS = {"openai": "OpenAI", "anthropic": "Anthropic"}

# These read OPENAI_BASE_URL or its like themselves, and pass it on as if the user had.
_FRAMEWORKS = ("agents", "agent_framework", "agent_framework_openai", "crewai")
# These also pass on the provider's own address, where the user gave none.
_WITH_DEFAULTS = ("litellm", "metagpt")


def watch_clients() -> None:
    for module in CLIENTS:
        wrapt.register_post_import_hook(_watch, module)


def origin_of(base_url: Any) -> Origin:
    return getattr(base_url, "_agl_origin", "unknown")


def _watch(module: Any) -> None:
    name = CLIENTS[module.__name__]
    for owner in filter(None, (getattr(module, each, None) for each in (name, f"Async{name}"))):
        owner.__init__ = _recording_origin(owner.__init__)


def _recording_origin(build: Any) -> Any:
    @functools.wraps(build)
    def init(client: Any, *args: Any, **kwargs: Any) -> None:
        build(client, *args, **kwargs)
        given, caller = kwargs.get("base_url"), sys._getframe(1).f_globals.get("__name__", "")
        package = caller.partition(".")[0]
        # The note is on the URL, which a client hands to its copies.
        if not given:
            client.base_url._agl_origin = "default"
        elif package in CLIENTS or package in _WITH_DEFAULTS:
            client.base_url._agl_origin = origin_of(given)
        elif package in _FRAMEWORKS:
            client.base_url._agl_origin = getattr(given, "_agl_origin", "passed on")
        else:
            client.base_url._agl_origin = "chosen"

    return init
