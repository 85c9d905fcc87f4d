"""The `scripted` engine: answers with no model. Its tokens are bytes."""

import json
import random
from typing import Any

from agl._contracts.chat import ChatRequest, Choice, Completion, Message
from agl._contracts.engine import EngineSpec
from agl._contracts.errors import RequestError
from agl._contracts.images import image_urls
from agl._contracts.options import Options
from agl._gateway.schema_examples import example

_END = 256


class ScriptedEngine:
    """Calls a tool only where the request forces one: a dry run should change nothing.

    For another script, override `reply`.
    """

    context = 500_000

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        pass

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def complete(self, request: ChatRequest) -> Completion:
        text = json.dumps([request.messages, request.tools])
        for url in set(image_urls(request.messages)):  # or one screenshot would fill the context
            text = text.replace(url, url[:64])
        prompt = list(text.encode())
        if len(prompt) > self.context:
            message = (
                f"the prompt has {len(prompt)} tokens, and the context length is {self.context}"
            )
            raise RequestError(message, "context_length_exceeded")
        seed = 0 if request.temperature == 0 else request.seed
        choices = [
            self._choice(request, await self.reply(request, random.Random(f"{seed}/{index}")))
            for index in range(request.n)
        ]
        return Completion(choices, prompt, len(prompt), sum(len(c.token_ids) for c in choices))

    async def reply(self, request: ChatRequest, draws: random.Random) -> Message:
        text = f"This is scripted reply {draws.randrange(10**6)}."
        call_id = f"call_{draws.getrandbits(32):08x}{len(request.messages)}"
        if isinstance(request.tool_choice, dict):
            name = request.tool_choice["function"]["name"]
            tools = [tool for tool in request.tools if tool["function"]["name"] == name]
            if not tools:
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
            return self.calling(tools[0], text, call_id)
        if request.tools and request.tool_choice == "required":
            # Round robin, so that the agent's loop reaches the tool that ends it.
            turn = sum(message["role"] == "assistant" for message in request.messages)
            return self.calling(request.tools[turn % len(request.tools)], text, call_id)
        wanted = request.response_format or {"type": "text"}
        if wanted["type"] != "text":
            text = json.dumps(example((wanted.get("json_schema") or {}).get("schema") or {}, text))
        return {"role": "assistant", "content": text}

    @staticmethod
    def calling(tool: dict[str, Any], text: str, call_id: str) -> Message:
        """A reply that calls this tool, with `text` for its strings."""
        arguments = json.dumps(example(tool["function"].get("parameters") or {}, text))
        function = {"name": tool["function"]["name"], "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    @staticmethod
    def decode(ids: list[int]) -> str:
        return bytes(token for token in ids if token != _END).decode(errors="replace")

    def _choice(self, request: ChatRequest, message: Message) -> Choice:
        if calls := message.get("tool_calls"):
            ids, reason = [*json.dumps(calls).encode(), _END], "tool_calls"
            return Choice(message, reason, ids, [-1.0] * len(ids))
        text = message["content"]
        text = text[: min((text.index(s) for s in request.stop if s in text), default=None)]
        # A byte is less than a real token, so a limit must not cut JSON that would have fitted.
        limit = None if request.response_format else request.max_tokens
        ids = [*text.encode(), _END][:limit]
        reason = "stop" if ids[-1] == _END else "length"
        return Choice(message | {"content": self.decode(ids)}, reason, ids, [-1.0] * len(ids))
