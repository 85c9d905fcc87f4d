"""Sample agents for agl-conformance."""

import asyncio
import json
import os
import tempfile
from pathlib import Path
from typing import Any

# On import MetaGPT reads a config from its project folder, and writes logs there.
_root = tempfile.TemporaryDirectory()
(_config := Path(_root.name, "config", "config2.yaml")).parent.mkdir()
_llm = {"api_key": "not-a-key", "model": "gpt-4o-mini", "calc_usage": False, "stream": False}
_config.write_text(json.dumps({"llm": _llm}))
os.environ["METAGPT_PROJECT_ROOT"] = _root.name

from metagpt.actions import Action, UserRequirement  # noqa: E402
from metagpt.environment import Environment  # noqa: E402
from metagpt.llm import LLM  # noqa: E402
from metagpt.provider.base_llm import BaseLLM  # noqa: E402
from metagpt.roles import Role  # noqa: E402
from metagpt.schema import Message  # noqa: E402

title = "MetaGPT"
library = "metagpt"
unsupported = dict.fromkeys(
    ("tool-spans", "tool-parents", "tool-errors"), "its tools run as code that the model writes"
)


class Write(Action):
    streams: bool = False

    async def run(self, *args: Any, **kwargs: Any) -> Any:
        (history,) = args
        return await self.llm.aask(history[-1].content, stream=self.streams)


class Review(Write):
    pass


def connect() -> BaseLLM:
    return LLM()


def _role(client: BaseLLM, name: str, action: Action, follows: type = UserRequirement) -> Role:
    role = Role(name=name, profile=name, llm=client)  # pyright: ignore[reportCallIssue]
    role.set_actions([action])
    role._watch([follows])
    return role


async def answer_async(client: BaseLLM, text: str) -> str:
    return str(await _role(client, "writer", Write()).run(text))


def answer(client: BaseLLM, text: str) -> str:
    return asyncio.run(answer_async(client, text))


async def stream(client: BaseLLM, text: str) -> str:
    return str(await _role(client, "writer", Write(streams=True)).run(text))


async def team(client: BaseLLM, text: str) -> str:
    office = Environment()
    office.add_roles([_role(client, "writer", Write()), _role(client, "critic", Review(), Write)])
    office.publish_message(Message(content=text))
    await office.run(k=2)
    return str(office.history)
