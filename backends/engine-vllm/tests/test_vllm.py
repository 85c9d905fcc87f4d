"""The engine, against a server that is held to vLLM's own protocol classes."""

import asyncio
import contextlib
import os
import re
import shlex
import threading
from pathlib import Path

import peft
import psutil
import pytest
import services
import torch
import transformers
from harness import ROOT, save_tiny_model, say
from torch_harness import EXPERTS, save_adapter, save_multimodal, to_triplets, update

from agl import UsageError
from agl._contracts.options import reject_unknown
from agl.plugin import ChatRequest, EngineError, EngineSpec, Triplet
from agl_conformance._checking import check, rules_of, subjects
from agl_engine_torch._cpu import CPU
from agl_engine_torch._model import quantization
from agl_engine_torch._model.policies import Policies
from agl_engine_vllm import _adapters
from agl_engine_vllm._engine import VLLMEngine
from agl_engine_vllm._options import VLLMOptions

STAND_IN = [str(ROOT / ".envs/vllm/bin/python"), str(Path(__file__).with_name("stand_in.py"))]
ENV = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def server_of(model, folder, *flags):
    port = services.free_port()
    command = [*STAND_IN, "serve", model, "--host=127.0.0.1", f"--port={port}", *flags]
    env = os.environ | ENV | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    return services.Process(command, folder / "log", port, env=env)


def stand_in_program(folder):
    program = folder / "vllm"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(STAND_IN)} "$@"\n')
    program.chmod(0o755)
    return program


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
def test_it_passes_the_three_suites_on_a_server_that_it_joins(tiny, tmp_path):
    flags, lacking = ["--enable-lora", "--logprobs-mode=processed_logprobs"], {}
    with server_of(tiny, tmp_path, *flags) as server:
        for kind in ("engine", "sampler", "learner"):
            (subject,) = subjects(kind, "vllm", {"model": tiny, "endpoint": server.url}, None)
            results = [check(kind, rule, subject) for rule in rules_of(kind)]
            lacking |= {each.rule: each.detail for each in results if each.status != "passed"}
    assert list(lacking) == ["image-training"] and "refuses images" in lacking["image-training"]


@pytest.mark.apart
async def test_a_server_that_cannot_serve_the_run_is_named(tiny, tmp_path):
    with server_of(tiny, tmp_path, "--enable-lora") as server:
        with pytest.raises(UsageError, match="--max-lora-rank"):
            async with started(tiny, server.url, lora_rank=64):
                pass
        async with started(tiny, server.url, endpoint_retries=0) as engine:
            with pytest.raises(UsageError, match="processed_logprobs"):
                await engine.complete(ChatRequest(say("Hi"), temperature=0.5))
            # vLLM takes at most four stop strings.
            answer = await engine.complete(ChatRequest(say("Hi"), max_tokens=4, stop=[*"12345"]))
            (choice,) = answer.choices
            (scored,) = await engine.learner.logprobs(
                [Triplet(answer.prompt_ids, choice.token_ids)]
            )
            assert scored == pytest.approx(choice.logprobs, abs=1e-4)
            server.kill()
            with pytest.raises(EngineError, match=server.url):
                await engine.complete(ChatRequest(say("Hi")))


@pytest.mark.apart
@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_moe"])
async def test_the_server_samples_from_the_adapter_that_was_trained(architecture, tmp_path):
    if architecture in EXPERTS:
        model = save_tiny_model(tmp_path / "model", architecture, **EXPERTS[architecture])
    else:
        model = save_multimodal(tmp_path / "model", architecture)
    request = ChatRequest(say("Hi"), max_tokens=4, temperature=0)
    async with started(model, vllm_program=str(stand_in_program(tmp_path)), vllm_env=ENV) as engine:
        before = to_triplets(await engine.complete(request), 0)
        await update(engine, before, lambda _, logprobs, __: logprobs.sum())
        after = to_triplets(await engine.complete(request), 0)
        assert (await engine.learner.logprobs(after))[0] == pytest.approx(
            after[0].logprobs, abs=1e-3
        )
        assert after[0].logprobs != pytest.approx(before[0].logprobs, abs=1e-2)
    assert not [p for p in psutil.Process().children(True) if model in p.cmdline()]


@pytest.fixture
def three_devices(monkeypatch):
    cards = [{"CARD": name} for name in "abc"]
    monkeypatch.setattr(CPU, "environments", lambda _: cards, raising=False)


@pytest.mark.apart
async def test_servers_on_other_devices_sample_while_a_step_is_taken(tiny, tmp_path, three_devices):
    requests = [ChatRequest(say("Hi"), max_tokens=4, conversation=str(n)) for n in range(8)]
    training, sampled = threading.Event(), threading.Event()

    def loss(_, logprobs, __):
        training.set()
        assert sampled.wait(60)
        return logprobs.sum()

    program = str(stand_in_program(tmp_path))
    async with started(tiny, vllm_program=program, vllm_env=ENV, sampler_devices="1,2") as engine:
        servers = [p for p in psutil.Process().children() if tiny in p.cmdline()]
        assert sorted(each.environ()["CARD"] for each in servers) == ["b", "c"]
        assert not any("gpu-memory" in flag for each in servers for flag in each.cmdline())
        step = asyncio.create_task(
            update(engine, to_triplets(await engine.complete(requests[0]), 1), loss)
        )
        await asyncio.to_thread(training.wait, 60)
        during = await asyncio.gather(*map(engine.complete, requests))
        sampled.set()
        await step
        after = await asyncio.gather(*map(engine.complete, requests))
        assert [answer.policy_version for answer in during + after] == [0] * 8 + [1] * 8
        calls = [call for answer in after for call in to_triplets(answer, 1)]
        for call, scored in zip(calls, await engine.learner.logprobs(calls), strict=True):
            assert scored == pytest.approx(call.logprobs, abs=1e-3)
    assert not any(each.is_running() for each in servers)


@pytest.mark.parametrize(
    ("url", "devices", "advice"),
    [
        (None, [3], "from 0 to 2"),
        (None, [1, 1], "each device once"),
        ("http://127.0.0.1:1", [1], "leave out endpoint"),
    ],
)
def test_devices_that_it_cannot_use_are_refused(tiny, three_devices, url, devices, advice):
    with pytest.raises(UsageError, match=advice):
        VLLMEngine(EngineSpec(tiny, url), VLLMOptions(sampler_devices=devices))


def test_a_cpu_has_no_sampler_devices(tiny):
    with pytest.raises(UsageError, match="needs GPUs or NPUs"):
        VLLMEngine(EngineSpec(tiny, device="cpu"), VLLMOptions(sampler_devices=[1]))


@pytest.mark.apart
async def test_a_server_that_ignores_the_adapter_is_refused(tiny, tmp_path):
    program, env = str(stand_in_program(tmp_path)), ENV | {"STAND_IN_IGNORES_ADAPTERS": "1"}
    with pytest.raises(UsageError, match="samples as if it had not"):
        async with started(tiny, vllm_program=program, vllm_env=env):
            pass


async def test_a_server_that_ends_at_once_shows_the_cause_and_keeps_its_log(tiny, tmp_path):
    program = tmp_path / "vllm"
    program.write_text(
        '#!/bin/sh\necho "$@" at $VLLM_HOST_IP; echo ValueError: no room; seq 99; exit 1\n'
    )
    program.chmod(0o755)
    with pytest.raises(UsageError, match=r"(?s)vLLM ended.*no room.*99") as raised:
        async with started(tiny, vllm_program=str(program)):
            pass
    log = Path(re.search(r"Its log is (.*), and says", str(raised.value))[1])
    assert "--max-model-len=-1" in log.read_text()
    assert "--gpu-memory-utilization=0.4" in log.read_text() and "at 127.0.0.1" in log.read_text()
    log.unlink()


def test_a_model_with_several_policies_is_refused(tmp_path):
    Policies(["a", "b"]).save(tmp_path)
    with pytest.raises(UsageError, match="several policies"):
        VLLMEngine(EngineSpec(str(tmp_path)), VLLMOptions())


def test_an_adapter_of_a_quantized_model_is_refused(tiny, tmp_path):
    save_adapter(tmp_path, tiny)
    quantization.save("4bit", tmp_path)
    with pytest.raises(UsageError, match="other weights than the 4-bit"):
        VLLMEngine(EngineSpec(str(tmp_path), training=True), VLLMOptions())


@pytest.mark.parametrize("key", ["cache_tokens", "policies", "quantize", "image_processor"])
def test_a_setting_of_the_torch_engine_is_refused_unless_a_run_stored_it(key):
    assert VLLMOptions.migrated({key: None, "lora_rank": 4}) == {"lora_rank": 4}
    with pytest.raises(UsageError, match=f"{key} is no longer a setting"):
        reject_unknown({key: None}, [VLLMOptions])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"embeddings": True}, "lm_head.weight"),
        ({"target_modules": ["embed_tokens"], "embeddings": False}, "lora_embedding_A"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"config": peft.IA3Config()}, "IA3"),
    ],
)
async def test_an_adapter_that_it_would_apply_in_part_is_refused(tiny, tmp_path, settings, named):
    save_adapter(tmp_path, tiny, **settings)
    with pytest.raises(UsageError, match=f"cannot apply the .*{named}"):
        async with started(str(tmp_path), training=False, vllm_program="no-such-vllm"):
            pass


@pytest.mark.parametrize("use_rslora", [False, True])
def test_a_served_adapter_has_one_scaling_and_the_same_logits(tiny, tmp_path, use_rslora):
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.0.self_attn.v_proj": 30}}
    own = save_adapter(tmp_path / "own", tiny, use_rslora=use_rslora, **patterns)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    folder = _adapters.served_copy(tmp_path / "own", base.config, tmp_path)
    served, ids = peft.PeftModel.from_pretrained(base, folder), torch.arange(8)[None]
    scalings = [each.scaling["default"] for each in served.modules() if hasattr(each, "lora_A")]
    assert scalings == pytest.approx([4 if use_rslora else 2] * 4)
    torch.testing.assert_close(served(ids).logits, own(ids).logits, atol=1e-4, rtol=0)


async def test_a_missing_program_says_what_to_install(tiny):
    with pytest.raises(UsageError, match="install vllm"):
        async with started(tiny, vllm_program="no-such-vllm"):
            pass
