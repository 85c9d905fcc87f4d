"""The `vllm` engine: vLLM samples, and the torch engine trains a LoRA adapter for it."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl import AGLError, UsageError
from agl.plugin import (
    ChatRequest,
    Completion,
    EngineSpec,
    TokenLoss,
    Triplet,
    find_device,
)
from agl_engine_vllm import _adapters
from agl_engine_vllm._client import Client, root_of
from agl_engine_vllm._options import TorchEngine, VLLMOptions
from agl_engine_vllm._process import Server, as_arguments, find_program
from agl_engine_vllm._sampler import Sampler
from agl_renderer import Chat

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM builds kernels for


class VLLMEngine:
    Options = VLLMOptions
    conformance = TorchEngine.conformance

    def __init__(self, spec: EngineSpec, options: VLLMOptions) -> None:
        if options.policies or (spec.training and not options.lora):
            raise UsageError(
                "the vllm engine serves one LoRA adapter: use the torch engine for several "
                "policies, and --algorithm verl to train all weights"
            )
        self._spec = spec
        self._options = options
        self._urls = [root_of(url) for url in filter(None, (spec.endpoint, *options.vllm_servers))]
        self._chat = Chat(spec.model, options.context_length, spec.pins)
        trainer = TorchEngine(dataclasses.replace(spec, pins=self._chat.pins), options)
        if trainer.quantized:
            raise UsageError(
                "vLLM would sample from other weights than the 4-bit ones that are trained: "
                "use the torch engine with quantize, or what `agl export` makes of such a run"
            )
        self._trainer = trainer
        self._stack = contextlib.AsyncExitStack()

    async def start(self) -> None:
        options, stack = self._options, self._stack
        if self._chat.adapter:
            _adapters.check_servable(Path(self._chat.adapter))
        if options.adapter_folder:
            Path(options.adapter_folder).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="agl-vllm-", dir=options.adapter_folder)
        self._scratch = Path(stack.enter_context(scratch)).resolve()
        key = os.environ.get("AGL_ENDPOINT_KEY")
        clients = [self._client(url, key) for url in self._urls] or [await self._own_server()]
        self._sampler = Sampler(self._chat, clients, training=self._spec.training)
        await self._sampler.connect()
        stack.push_async_callback(self._unload)
        if self._spec.training:
            stack.push_async_callback(self._trainer.close)
            await self._trainer.start()
            await self._publish(check=True)
        elif self._chat.adapter:
            await self._serve(Path(self._chat.adapter), 0, check=True)

    async def close(self) -> None:
        await self._stack.aclose()

    async def complete(self, request: ChatRequest) -> Completion:
        return await self._chat.complete(request, self._sampler.sample)

    def version(self) -> int:
        return self._trainer.version()

    def pins(self) -> dict[str, str]:
        return self._chat.pins

    def encode(self, request: ChatRequest, reply: dict[str, Any]) -> Triplet:
        return self._chat.encode(request, reply)

    def count_tokens(self, request: ChatRequest) -> int:
        return self._chat.count_tokens(request)

    def decode(self, ids: list[int]) -> str:
        return self._chat.decode(ids)

    async def update(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        metrics = await self._trainer.update(triplets, loss)
        await self._publish()
        return metrics

    def scale_learning_rate(self, factor: float) -> None:
        self._trainer.scale_learning_rate(factor)

    async def keep_reference(self) -> None:
        await self._trainer.keep_reference()

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        return await self._trainer.logprobs(triplets, reference=reference)

    async def states(self, triplets: Sequence[Triplet]) -> list[Any]:
        return await self._trainer.states(triplets)

    async def save(self, folder: Path) -> None:
        await self._trainer.save(folder)

    async def load(self, folder: Path) -> None:
        await self._trainer.load(folder)
        await self._publish()

    async def export(self, folder: Path) -> None:
        await self._trainer.export(folder)

    async def export_as(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        await self._trainer.export_as(folder, dtype, adapter=adapter)

    async def _publish(self, *, check: bool = False) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as saved:
            await self._trainer.save(Path(saved))
            await self._serve(Path(saved), self.version(), check=check)

    async def _serve(self, adapter: Path, version: int, *, check: bool) -> None:
        copy = functools.partial(_adapters.served_copy, adapter, self._chat.config, self._scratch)
        if check:
            await self._sampler.check_applies(await asyncio.to_thread(copy, scrambled=True))
        earlier = list(self._scratch.glob("adapter-*"))
        await self._sampler.switch(version, await asyncio.to_thread(copy))
        for path in earlier:
            shutil.rmtree(path)

    async def _unload(self) -> None:
        with contextlib.suppress(AGLError):  # a server that has died holds nothing
            await self._sampler.switch(0, None)

    def _client(self, url: str, key: str | None) -> Client:
        client = Client(url, key, self._options.endpoint_retries)
        self._stack.push_async_callback(client.close)
        return client

    async def _own_server(self) -> Client:
        options, server = self._options, Server()
        command = [find_program(options.vllm_program), "serve", self._chat.base]
        self._stack.push_async_callback(server.stop)
        await server.start([*command, *as_arguments(self._flags())], options.vllm_env)
        client = self._client(server.url, server.key)
        await server.wait_until(client.is_up, options.vllm_start_seconds)
        return client

    def _flags(self) -> dict[str, Any]:
        options, rank = self._options, self._options.lora_rank
        flags = find_device(self._spec.device).settings("vllm") | {
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
            # The trainer replays llguidance's masks, so the server must use the same.
            "structured_outputs_config": {"backend": "guidance"},
            # -1 is the longest that fits. A model's own may need more than the whole GPU.
            "max_model_len": options.context_length or -1,
        }
        flags |= {"revision": self._chat.revision, "tokenizer_revision": self._chat.revision}
        if self._chat.new_ids:  # its grammars and stop strings go by their text
            self._chat.save(tokenizer := self._scratch / "tokenizer")
            flags["tokenizer"] = str(tokenizer)
        if options.precision != "auto":
            flags["dtype"] = options.precision
        if experts := _adapters.has_experts(self._chat.config):
            rank *= 2  # PEFT gives an expert's joined gate and up layers the rank of both
        if self._chat.adapter:
            rank = _adapters.rank(Path(self._chat.adapter))
        if self._spec.training or self._chat.adapter:
            fitting = next((each for each in _RANKS if each >= rank), rank)
            flags |= {"enable_lora": True, "max_lora_rank": fitting, "max_loras": 2}
            flags["enable_mixed_moe_lora_format"] = experts or None
        if self._spec.training:
            flags["gpu_memory_utilization"] = 0.4  # the rest is the trainer's
        return flags | {key.replace("-", "_"): value for key, value in options.vllm_flags.items()}
