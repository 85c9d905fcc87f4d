"""Samples on several servers, under an adapter that is replaced while calls go on."""

import asyncio
import secrets
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl import UsageError
from agl.plugin import EngineError, RequestError, Sample, TokenRequest
from agl_engine_vllm._client import Client
from agl_renderer import Chat, structured_outputs

# Sent with every call, or vLLM would take them from the model's generation_config.json.
_NEUTRAL = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "frequency_penalty": 0.0}
_NEUTRAL |= {"presence_penalty": 0.0}
_MAX_STOPS = 4  # vLLM refuses more. The renderer cuts a reply at the others.


@dataclass
class _Served:
    version: int
    adapter: str | None
    calls: set[asyncio.Future[Any]] = field(default_factory=set)


class ServerPool:
    def __init__(self, chat: Chat, clients: list[Client], *, training: bool) -> None:
        self._chat = chat
        self._clients = clients
        self._training = training
        self._served = _Served(0, None)
        self._base_names: dict[Client, str] = {}
        self._raw_logprobs: set[Client] = set()
        """The servers that report log-probabilities from before temperature is applied."""

    async def connect(self) -> None:
        for client in self._clients:
            models = [model for model in await client.models() if not model.get("parent")]
            ours = [m for m in models if self._chat.base in (m["id"], m.get("root"))]
            if not ours:
                served = ", ".join(model["id"] for model in models)
                raise UsageError(f"{client.name} serves {served}, and not {self._chat.base}")
            self._base_names[client] = ours[0]["id"]
            self._chat.context = min(self._chat.context, ours[0].get("max_model_len") or 2**31)
            # With top_k=1, a processed log-probability is 0, and a raw one is not.
            probe = self._body([0], 1) | {"model": ours[0]["id"], "temperature": 1.0, "top_k": 1}
            if _read((await client.complete(probe))[0], client, 0).logprobs[0] < -1e-3:
                self._raw_logprobs.add(client)

    async def check_applies(self, scrambled: Path) -> None:
        """vLLM loads an adapter whose keys match nothing, and then samples the base model."""
        name = f"agl-{secrets.token_hex(4)}-check"
        body = self._body(list(range(5, 13)), 4) | {"temperature": 0.0}
        for client in self._clients:
            await client.load_adapter(name, scrambled)
            try:
                base, adapted = [
                    _read((await client.complete(body | {"model": model}))[0], client, 0)
                    for model in (self._base_names[client], name)
                ]
            finally:
                await client.unload_adapter(name)
            pairs = zip(base.logprobs, adapted.logprobs, strict=False)
            if base.ids == adapted.ids and all(abs(a - b) < 0.1 for a, b in pairs):
                raise UsageError(
                    f"{client.name} loads our adapter and samples as if it had not: upgrade "
                    "vLLM, or use the torch engine"
                )

    async def switch(self, version: int, path: Path | None) -> None:
        """A new name each time: vLLM keys its prefix cache on the adapter's name."""
        name = path and f"agl-{secrets.token_hex(4)}-v{version}"
        if name and path:
            await asyncio.gather(*(client.load_adapter(name, path) for client in self._clients))
        old, self._served = self._served, _Served(version, name)
        if old.calls:
            await asyncio.wait(old.calls)
        if old.adapter:
            await asyncio.gather(*(client.unload_adapter(old.adapter) for client in self._clients))

    async def sample(self, request: TokenRequest) -> list[Sample]:
        if request.images:
            raise RequestError("the vllm engine takes only text", "unsupported_content")
        weights, temperature = self._served, request.temperature
        # A rollout stays on one server, whose cache holds its history.
        client = self._clients[zlib.crc32(request.conversation.encode()) % len(self._clients)]
        reshaped = temperature != 1 or request.schema is not None
        if self._training and temperature and reshaped and client in self._raw_logprobs:
            raise UsageError(
                f"{client.name} reports probabilities from before temperature and JSON masks: "
                "start it with --logprobs-mode processed_logprobs"
            )
        body = self._body(request.prompt_ids, request.max_tokens) | {
            "model": weights.adapter or self._base_names[client],
            "n": request.n,
            "temperature": temperature,
            # vLLM refuses 0, which asks for the likeliest token alone.
            "top_p": max(request.top_p, 1e-9),
            "seed": request.seed,
            "stop": list(request.stop)[:_MAX_STOPS],
            "stop_token_ids": sorted(request.stop_ids),
        }
        if request.schema is not None:
            body["structured_outputs"] = structured_outputs(request.schema)
        if not temperature:
            body["n"] = 1  # vLLM refuses several greedy replies, since they would all be the same
        weights.calls.add(call := asyncio.ensure_future(client.complete(body)))
        call.add_done_callback(weights.calls.discard)
        choices = await call
        if any(each.get("prompt_token_ids") not in (None, request.prompt_ids) for each in choices):
            raise EngineError(f"{client.name} read other `prompt_token_ids` than it was sent")
        replies = [_read(choice, client, weights.version) for choice in choices]
        return replies if temperature else replies * request.n

    def _body(self, prompt_ids: list[int], max_tokens: int) -> dict[str, Any]:
        return _NEUTRAL | {
            "prompt": prompt_ids,
            "max_tokens": max_tokens,
            "logprobs": 0,
            "return_token_ids": True,
            "skip_special_tokens": False,
        }


def _read(choice: dict[str, Any], client: Client, version: int) -> Sample:
    if choice.get("finish_reason") not in ("stop", "length"):
        raise EngineError(f"{client.name} ended a reply with {choice.get('finish_reason')!r}")
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs")
    if not choice.get("token_ids") or not logprobs or None in logprobs:
        lacking = "logprobs" if choice.get("token_ids") else "token_ids"
        raise UsageError(f"{client.name} returned no `{lacking}`: it must be vLLM 0.12 or later")
    return Sample(choice["token_ids"], logprobs, version)
