"""The `Sampler` protocol on vLLM: joins or starts servers, and hands them each new adapter."""

import asyncio
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from agl import AGLError, UsageError
from agl.plugin import EngineSpec, Sample, TokenRequest, Weights
from agl_engine_vllm import _adapters
from agl_engine_vllm._client import Client, root_of
from agl_engine_vllm._flags import serve_arguments
from agl_engine_vllm._options import VLLMOptions
from agl_engine_vllm._placement import place
from agl_engine_vllm._pool import ServerPool
from agl_engine_vllm._process import Server, find_program
from agl_renderer import Chat


class VLLMSampler:
    def __init__(self, spec: EngineSpec, options: VLLMOptions, chat: Chat) -> None:
        self._spec, self._options, self._chat = spec, options, chat
        self._urls = [root_of(url) for url in filter(None, (spec.endpoint, *options.vllm_servers))]
        if self._urls and options.sampler_devices:
            raise UsageError("sampler_devices starts servers: leave out endpoint and vllm_servers")
        self._places = place(spec.device, options.sampler_devices)
        self._stack = contextlib.AsyncExitStack()

    async def start(self) -> None:
        options, adapter = self._options, self._chat.adapter
        if adapter:
            _adapters.check_servable(Path(adapter))
        if options.adapter_folder:
            Path(options.adapter_folder).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="agl-vllm-", dir=options.adapter_folder)
        self._scratch = Path(self._stack.enter_context(scratch)).resolve()
        key = os.environ.get(self._spec.key_variable)
        clients = [self._client(url, key) for url in self._urls] or await self._start_servers()
        self._pool = ServerPool(self._chat, clients, training=self._spec.training)
        self._is_checked = False
        await self._pool.connect()
        self._stack.push_async_callback(self._unload)
        if adapter:
            await self._serve(Path(adapter), 0)

    async def close(self) -> None:
        await self._stack.aclose()

    async def sample(self, request: TokenRequest) -> list[Sample]:
        return await self._pool.sample(request)

    async def load(self, weights: Weights) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            await weights.write_weights(Path(folder))
            if not Path(folder, _adapters.CONFIG).is_file():
                raise UsageError("vLLM loads only a LoRA adapter, and the learner wrote none")
            await self._serve(Path(folder), weights.version())

    async def _serve(self, adapter: Path, version: int) -> None:
        copy = functools.partial(_adapters.served_copy, adapter, self._chat.config, self._scratch)
        if not self._is_checked:
            await self._pool.check_applies(await asyncio.to_thread(copy, scrambled=True))
            self._is_checked = True
        earlier = list(self._scratch.glob("adapter-*"))
        await self._pool.switch(version, await asyncio.to_thread(copy))
        for path in earlier:
            shutil.rmtree(path)

    async def _unload(self) -> None:
        with contextlib.suppress(AGLError):  # a server that has died holds nothing
            await self._pool.switch(0, None)

    def _client(self, url: str, key: str | None) -> Client:
        client = Client(url, key, self._options.endpoint_retries)
        self._stack.push_async_callback(client.close)
        return client

    async def _start_servers(self) -> list[Client]:
        """All start before any is waited for, since each takes minutes."""
        options, program, started = self._options, find_program(self._options.vllm_program), []
        for index, env in self._places.items():
            shared, server = self._spec.training and index == 0, Server()
            arguments = serve_arguments(
                self._spec, options, self._chat, self._scratch, beside_learner=shared
            )
            self._stack.push_async_callback(server.stop)
            await server.start([program, *arguments], options.vllm_env | env)
            started.append((server, self._client(server.url, server.key)))
        for server, client in started:
            await server.wait_until(client.is_up, options.vllm_start_seconds)
        return [client for _, client in started]
