"""What only a GPU or a Mac would run, forced on a CPU."""

import asyncio
import contextlib
import logging
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import transformers
from harness import save_tiny_model, say
from torch_harness import decoder_of, runner_of, started, to_triplets, update

from agl import UsageError
from agl.plugin import ChatRequest, EngineError, find_device
from agl_engine_torch import _engine
from agl_engine_torch._cpu import CPU
from agl_engine_torch._layers import elementwise
from agl_engine_torch._layers.attention_backends import AttentionParams
from agl_engine_torch._mps import MPS
from agl_engine_torch._sampler import cuda_graphs, decode_step

REQUEST = ChatRequest(say("Tell me a story. " * 3), n=8, max_tokens=20, seed=0)


async def gap_of(engine, request=REQUEST):
    calls = to_triplets(await engine.complete(request), 1)
    pairs = zip(calls, await engine.learner.logprobs(calls), strict=True)
    return fmean(abs(a - b) for c, scored in pairs for a, b in zip(c.logprobs, scored, strict=True))


async def test_large_queries_and_keys_leave_a_small_gap_in_bfloat16(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "qwen2", hidden_size=256, initializer_range=0.04, rope_theta=1e6)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    attention = model.model.layers[0].self_attn
    for layer, bias in ((attention.q_proj, 60), (attention.k_proj, 160)):
        layer.bias.data.view(-1, 32)[:, -1] = bias
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    async with started(str(tmp_path), precision="bfloat16", compile=False) as engine:
        assert runner_of(engine).fused and await gap_of(engine) < 0.01


def test_decoding_with_sinks_keeps_large_scores_exact():
    q, k, v = torch.randn(3, 1, 1, 8, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    q[..., 0], k[..., 0] = 60, 160
    others = torch.zeros(8), AttentionParams(0.25, sinks=torch.zeros(1))
    with torch.autocast("cpu", torch.bfloat16):
        found = decode_step._attend(q, k, v, *others)
    exact = decode_step._attend(q.float(), k.float(), v.float(), *others)
    torch.testing.assert_close(found.float(), exact, atol=0.03, rtol=0)


async def test_nearly_every_decoding_step_replays_a_graph(tiny, monkeypatch):
    captures = []
    monkeypatch.setattr(cuda_graphs, "capture", lambda step, _: (step, captures.append(step)))
    async with started(tiny, compile=False) as engine:
        engine.chat.end_ids.clear()
        (graphs := decoder_of(engine).graphs).enabled = True
        lengths = range(10, 250, 10)
        requests = [ChatRequest(say("abc"[n % 3] * 99), max_tokens=n, seed=n) for n in lengths]
        await asyncio.gather(*map(engine.complete, requests))
    assert graphs.replays >= 210 and len(captures) <= 12, (graphs.replays, len(captures))


@pytest.fixture
def cuda(monkeypatch):
    """torch's own `graph` context, over a fake of the device. Its streams are names."""
    state = SimpleNamespace(stream="main", pools=[], broken=False)

    class Graph:
        def capture_begin(self, pool=None, **_):
            state.pools.append(pool)

        def capture_end(self):
            if state.broken:
                raise RuntimeError("the capture was invalidated")

        def pool(self):
            return "first"

        def replay(self):
            pass

    class Stream(contextlib.AbstractContextManager):
        def __init__(self, name):
            self.name = name

        def __enter__(self):
            self.before, state.stream = state.stream, self.name

        def __exit__(self, *_):
            state.stream = self.before

    fakes = {"CUDAGraph": Graph, "stream": Stream, "current_stream": lambda: state.stream}
    for name, fake in (fakes | {"synchronize": lambda: None}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", "side")
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    runner = SimpleNamespace(fused=True, logits_agree=torch.equal, forward_passes=0)
    state.graphs = cuda_graphs.CUDAGraphs(runner, wanted=True)
    return state


def test_graphs_share_a_pool_while_one_of_them_lives(cuda):
    for shapes in ("aabb", "cc"):
        for shape in shapes:
            cuda.graphs.run(shape, torch.neg, torch.ones(1))
        cuda.graphs.clear()
    assert cuda.pools == [None, "first", None]


def test_a_capture_that_cannot_end_stops_all_decoding(cuda):
    cuda.broken = True
    cuda.graphs.run("a", torch.neg, torch.ones(1))
    for shape in "ab":
        with pytest.raises(EngineError, match=r"invalidated.*compile=false"):
            cuda.graphs.run(shape, torch.neg, torch.ones(1))
    assert cuda.stream == "main"


def test_a_step_that_refuses_its_capture_goes_on_without(cuda, caplog):
    def step(x):
        if cuda.stream == "side":
            raise RuntimeError("not while capturing")
        return -x

    assert [cuda.graphs.run("a", step, torch.ones(1)) for _ in range(3)] == [-1] * 3
    assert not cuda.graphs.enabled and "not while capturing" in caplog.text


async def test_all_weights_are_not_trained_without_room_for_their_moments(tiny, monkeypatch):
    monkeypatch.setattr(CPU, "memory", lambda _: 200_000)
    with pytest.raises(UsageError, match="leave lora=true"):
        async with started(tiny, lora=False):
            pass


async def test_trained_weights_are_cast_once_for_each_version(tiny):
    async with started(tiny, lora=False, precision="bfloat16") as engine:
        calls, cached = (
            to_triplets(await engine.complete(REQUEST), 1),
            runner_of(engine).switch.cached,
        )
        copies = dict(cached)
        await engine.complete(REQUEST)
        assert cached == copies and len(copies) == 2 * 7 + 1
        await update(engine, calls, lambda _, logprobs, __: logprobs.sum())
        assert await gap_of(engine) < 0.05


async def test_torch_compile_has_room_for_every_variant(tmp_path, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: real(f, backend="eager", **k))
    # With no GPU, torch 2.10's CUDA build crashes once the first thread that compiled has ended.
    torch.compile(lambda x: x + 1)(torch.ones(1))
    torch.compiler.reset()
    model = save_tiny_model(tmp_path, "qwen3", head_dim=8)
    async with started(model, precision="bfloat16", compile=False) as engine:
        runner, thread = runner_of(engine), engine._model.thread

        def compile_strictly():
            torch._dynamo.config.fail_on_recompile_limit_hit = True
            return runner.fused.ops.compile(runner.device, runner.dtype)

        monkeypatch.setattr(torch._dynamo.config, "fail_on_recompile_limit_hit", False)
        assert await thread.run(compile_strictly)
        for n in (1, 3):
            calls = to_triplets(await engine.complete(ChatRequest(say("Hi"), n=n, max_tokens=3)), 1)
            await engine.learner.logprobs(calls)
            await update(engine, calls, lambda _, logprobs, __: logprobs.sum())
    variants = torch._dynamo.eval_frame._debug_get_cache_entry_list(elementwise.rms_norm.__code__)
    assert 8 < len(variants) < elementwise._MAX_VARIANTS / 2


def test_a_mac_computes_on_its_cpu_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(MPS, "missing", lambda _: None)
    assert not isinstance(find_device("auto"), MPS) and isinstance(find_device("mps"), MPS)


def test_a_macs_cached_pool_counts_as_free(monkeypatch):
    for name, size in {
        "recommended_max": 10,
        "driver_allocated": 9,
        "current_allocated": 2,
    }.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    assert MPS().memory() == 8


@pytest.mark.parametrize(("device", "lora"), [("cuda", True), ("cuda", False), ("cpu", True)])
async def test_vllm_is_suggested_where_it_would_work(tiny, monkeypatch, caplog, device, lora):
    async def start(engine):
        engine._model.runner = SimpleNamespace(device=torch.device(device))

    monkeypatch.setattr(_engine.PairedEngine, "start", start)
    monkeypatch.setattr(_engine.shutil, "which", lambda name: name)
    with caplog.at_level(logging.INFO, "agl"):
        async with started(tiny, lora=lora):
            assert ("engine=vllm" in caplog.text) == (device == "cuda" and lora)
