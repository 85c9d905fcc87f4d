"""`--env mcp:SERVER`: a tool-calling agent. The tasks and the reward are the user's."""

import asyncio
import functools
import inspect
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
from pydantic import Field

import agl
from agl.plugin import EnvironmentArgs, Split
from agl_environment_mcp._episode import Episode
from agl_environment_mcp._servers import servers_named
from agl_environment_mcp._tools import Tools, opened
from agl_environments import SimulatedUser

_START_SECONDS = 120


class _Args(EnvironmentArgs):
    system: str | None = None
    tools: list[str] | None = Field(default=None, min_length=1)
    user_turns: int = Field(default=5, ge=1)
    user_tokens: int = Field(default=256, ge=1)


class MCPEnvironment:
    conformance = "agl_environment_mcp._conformance"

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        self._servers, self._args = servers_named(name), _Args.read(args)

    def tasks(self, split: Split) -> list[dict[str, Any]]:
        return []

    def agent(self, reward: Callable[..., Any] | None) -> Callable[..., Any]:
        if not reward:
            raise agl.UsageError("an MCP server has no reward: pass --reward file.py:function")
        with ThreadPoolExecutor(1) as pool:  # this thread may be running an event loop
            pool.submit(asyncio.run, self._check()).result()

        async def use_tools(task: dict[str, Any], llm: agl.LLM) -> Any:
            if not (task.get("question") or task.get("goal")):
                raise ValueError(f"a task needs a `question` or a `goal`, and has {list(task)}")
            if isinstance(task.get("question"), list | dict):
                raise ValueError("a task's `question` must be text")
            with tempfile.TemporaryDirectory(prefix="agl-mcp-") as folder:
                Path(folder, "task.json").write_text(json.dumps(task), encoding="utf-8")
                async with opened(self._servers, folder) as tools:
                    episode = Episode(await self._converse(task, llm, tools), Path(folder), tools)
                    if inspect.iscoroutinefunction(reward):
                        return await reward(task, episode)
                    return await asyncio.to_thread(reward, task, episode)

        return use_tools

    async def _check(self) -> None:
        """A server that does not start stops the run before a model is loaded."""
        with (
            tempfile.TemporaryDirectory(prefix="agl-mcp-") as folder,
            tempfile.TemporaryFile("w+", errors="replace") as log,
        ):
            Path(folder, "task.json").write_text("{}", encoding="utf-8")
            try:
                async with (
                    asyncio.timeout(_START_SECONDS),
                    opened(self._servers, folder, log) as tools,
                ):
                    offered = tools.offered(self._args.tools)
            except agl.UsageError:
                raise
            except Exception as error:
                log.seek(0)
                printed = log.read().strip().rpartition("\n")[2][:500]
                cause = printed or f"{type(error).__name__}: {error}"
                raise agl.UsageError(f"the MCP server does not start or answer ({cause})") from None
        if not offered:
            raise agl.UsageError("the MCP server has no tools")

    async def _converse(self, task: dict[str, Any], llm: agl.LLM, tools: Tools) -> list[Any]:
        args, user = self._args, None
        system = args.system
        if system is None:
            system = "\n\n".join(filter(None, (c.instructions for c in tools.clients.values())))
        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        said = str(task.get("question") or "")
        if goal := task.get("goal"):
            limits = {"max_turns": args.user_turns, "max_tokens": args.user_tokens}
            user = SimulatedUser(llm, str(goal), said, **limits)
            said = await user.areply()
        while said:
            messages.append({"role": "user", "content": said})
            await _answer(llm, messages, tools, tools.offered(args.tools))
            said = user and await user.areply(messages[-1]["content"] or "")
        return messages


async def _answer(llm: agl.LLM, messages: list[Any], tools: Tools, offered: list[Any]) -> None:
    """Calls tools until the model replies in words. The run's `max_calls` ends a loop."""
    chat = _client(llm.base_url).with_options(api_key=llm.api_key).chat
    names = [tool["function"]["name"] for tool in offered]
    while True:
        with agl.agent("assistant"):
            reply = await chat.completions.create(model=llm.model, messages=messages, tools=offered)
        message = reply.choices[0].message
        messages.append({"content": None, **message.model_dump(exclude_none=True)})
        if not message.tool_calls:
            return
        for call in messages[-1]["tool_calls"]:  # in order, since a call may change the state
            text = await tools.observe(
                call["function"]["name"], call["function"]["arguments"], names
            )
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})


@functools.cache
def _client(base_url: str) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=base_url, api_key="unset")
