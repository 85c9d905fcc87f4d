"""The Responses API's kinds of tool, as the plain functions that a chat template knows."""

import contextlib
import json
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from agl._contracts.errors import RequestError
from agl._gateway.api import Extensible, Json, drop_none, function_tool

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Tool(Extensible):
    """A `custom` tool takes free text, and not JSON."""

    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Namespace(Extensible):
    type: Literal["namespace"]
    name: str
    tools: list[_Tool]


class _Search(Extensible):
    """Codex offers these unasked, so they are set aside where other hosted tools are refused."""

    type: Literal["web_search", "tool_search"]


AnyTool = Annotated[_Tool | _Namespace | _Search, Field(discriminator="type")]


def flat_name(namespace: str | None, name: str) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class Toolbox:
    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self._tools: dict[str, tuple[str | None, _Tool]] = {}
        self.set_aside: list[str] = []
        for tool in tools:
            if isinstance(tool, _Search):
                self.set_aside.append(f"tools.{tool.type}")
            elif isinstance(tool, _Namespace):
                for each in tool.tools:
                    self._add(tool.name, each)
            else:
                self._add(None, tool)

    def _add(self, namespace: str | None, tool: _Tool) -> None:
        name = flat_name(namespace, tool.name)
        if self._tools.get(name, (namespace,))[0] != namespace:
            raise RequestError(f"tools: two of them would be named {name!r}; rename one")
        self._tools[name] = namespace, tool

    def functions(self) -> list[Json]:
        return [
            function_tool(name, t.description, _ONE_TEXT if t.type == "custom" else t.parameters)
            for name, (_, t) in self._tools.items()
        ]

    def item(self, function: Json) -> Json:
        """A sampled call, under the name and in the form in which its tool was offered."""
        namespace, tool = self._tools.get(function["name"], (None, None))
        named = drop_none(name=tool.name if tool else function["name"], namespace=namespace)
        if not (tool and tool.type == "custom"):
            return {"type": "function_call", **named, "arguments": function["arguments"]}
        text = function["arguments"]  # if they are wrong, the tool says so
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = given if isinstance(given := json.loads(text)["input"], str) else text
        return {"type": "custom_tool_call", **named, "input": text}
