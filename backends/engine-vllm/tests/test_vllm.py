"""The engine, against a server that is held to vLLM's own protocol classes."""

import contextlib
import os
import shlex
from pathlib import Path

import psutil
import pytest
import services
from harness import ROOT, say

from agl import UsageError
from agl.plugin import ChatRequest, EngineError, EngineSpec, Triplet
from agl_conformance._checking import check, rules_of, subjects
from agl_engine_vllm._engine import VLLMEngine
from agl_engine_vllm._options import VLLMOptions

STAND_IN = [str(ROOT / ".envs/vllm/bin/python"), str(Path(__file__).with_name("stand_in.py"))]
ENV = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}


def server_of(model, folder, *flags):
    port = services.free_port()
    command = [*STAND_IN, "serve", model, "--host=127.0.0.1", f"--port={port}", *flags]
    env = os.environ | ENV | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    return services.Process(command, folder / "log", port, env=env)


@contextlib.asynccontextmanager
async def started(model, url=None, *, training=True, **options):
    settings = VLLMOptions(precision="float32", learning_rate=1e-2, **options)
    engine = VLLMEngine(EngineSpec(model, url, training=training), settings)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.close()


@pytest.mark.apart
def test_it_passes_the_engine_suite_on_a_server_that_it_joins_or_starts(tiny, tmp_path):
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(STAND_IN)} "$@"\n')
    program.chmod(0o755)
    flags = ["--enable-lora", "--logprobs-mode=processed_logprobs"]
    with server_of(tiny, tmp_path, *flags) as server:
        (joined,) = subjects("engine", "vllm", {"model": tiny, "endpoint": server.url}, None)
        (own,) = subjects("engine", "vllm", {"vllm_program": str(program), "vllm_env": ENV}, None)
        # Export makes another model, which needs another server.
        results = [
            check("engine", rule, own if rule.name == "export" else joined)
            for rule in rules_of("engine")
        ]
    assert [result for result in results if result.status != "passed"] == []
    assert not [p for p in psutil.Process().children(True) if str(program) in p.cmdline()]


@pytest.mark.apart
async def test_a_server_that_cannot_serve_the_run_is_named(tiny, tmp_path):
    with server_of(tiny, tmp_path, "--enable-lora") as server:
        with pytest.raises(UsageError, match="--max-lora-rank"):
            async with started(tiny, server.url, lora_rank=64):
                pass
        async with started(tiny, server.url, endpoint_retries=0) as engine:
            with pytest.raises(UsageError, match="processed_logprobs"):
                await engine.complete(ChatRequest(say("Hi"), temperature=0.5))
            answer = await engine.complete(ChatRequest(say("Hi"), max_tokens=4))
            (choice,) = answer.choices
            (scored,) = await engine.logprobs([Triplet(answer.prompt_ids, choice.token_ids)])
            assert scored == pytest.approx(choice.logprobs, abs=1e-4)
            server.kill()
            with pytest.raises(EngineError, match=server.url):
                await engine.complete(ChatRequest(say("Hi")))


async def test_a_server_that_ends_at_once_shows_its_last_words(tiny, tmp_path):
    program = tmp_path / "vllm"
    program.write_text("#!/bin/sh\necho out of memory; exit 1\n")
    program.chmod(0o755)
    with pytest.raises(UsageError, match=r"(?s)vLLM ended.*out of memory"):
        async with started(tiny, vllm_program=str(program)):
            pass


async def test_a_missing_program_says_what_to_install(tiny):
    with pytest.raises(UsageError, match="install vllm"):
        async with started(tiny, vllm_program="no-such-vllm"):
            pass
