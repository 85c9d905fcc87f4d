"""One vLLM server, as its HTTP routes."""

import asyncio
import json
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from agl import UsageError
from agl.plugin import EngineError, RequestError
from agl_engine_vllm._adapters import adapts_experts, rank

_SILENCE_SECONDS = 1800  # a reply comes whole, and may have waited in the server's queue


def root_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        parts, valid = None, False
    if not (parts and valid) or parts.password or parts.query:
        raise UsageError(
            "a vLLM server is a URL such as http://localhost:8000, with its key in AGL_ENDPOINT_KEY"
        )
    return url.rstrip("/").removesuffix("/v1")


class Client:
    def __init__(self, url: str, key: str | None, retries: int) -> None:
        self.name = f"the vLLM server at {url}"
        self._url = url
        self._retries = retries
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    async def close(self) -> None:
        await self._session.close()

    async def is_up(self) -> bool:
        try:
            async with self._session.get(f"{self._url}/health") as response:
                return response.status == 200
        except aiohttp.ClientError:
            return False

    async def models(self) -> list[dict[str, Any]]:
        return self._json(*await self._request("GET", "models"), "data")

    async def complete(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        status, text = await self._request("POST", "completions", body)
        if status in (400, 422):
            raise RequestError(f"{self.name} refused the call: {text[:300]}")
        return self._json(status, text, "choices")

    async def load_adapter(self, name: str, path: Path) -> None:
        body: dict[str, Any] = {"lora_name": name, "lora_path": str(path)}
        if experts := adapts_experts(path):
            body["is_3d_lora_weight"] = True
        status, text = await self._request("POST", "load_lora_adapter", body)
        # A reply that was lost makes the retry meet its own adapter.
        if status != 200 and all(model["id"] != name for model in await self.models()):
            raise UsageError(
                f"{self.name} did not load the adapter ({status}: {text[:200]}). Start it with "
                f"--enable-lora, {'--enable-mixed-moe-lora-format, ' * experts}"
                f"a --max-lora-rank of {rank(path)} or more and "
                f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and let it read {path} (see adapter_folder)"
            )

    async def unload_adapter(self, name: str) -> None:
        await self._request("POST", "unload_lora_adapter", {"lora_name": name})

    def _json(self, status: int, text: str, field: str) -> Any:
        if status in (401, 403):
            raise UsageError(f"{self.name} wants its key: set AGL_ENDPOINT_KEY")
        try:
            return json.loads(text)[field]
        except (ValueError, LookupError, TypeError):
            raise EngineError(f"{self.name} sent no `{field}` ({status}: {text[:300]})") from None

    async def _request(self, method: str, route: str, body: Any = None) -> tuple[int, str]:
        problem = ""
        for tries in range(self._retries + 1):
            await asyncio.sleep(0.25 * 2**tries if tries else 0)
            try:
                async with self._session.request(method, f"{self._url}/v1/{route}", json=body) as r:
                    text = await r.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = f"{type(error).__name__}: {error}"
                continue
            if r.status < 500 and r.status != 429:
                return r.status, text
            problem = f"HTTP {r.status}: {text[:300]}"
        raise EngineError(f"{self.name} failed {self._retries + 1} times ({problem}); is it up?")
