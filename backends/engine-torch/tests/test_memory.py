"""Budgets that follow the device, running out of memory, and waiting for room."""

import asyncio
import time

import pytest
import torch
import transformers
from harness import say
from torch_harness import started, to_triplets

from agl.plugin import ChatRequest, EngineError, Triplet
from agl_engine_torch import _cpu, _scoring
from agl_engine_torch._budgets import Budgets, is_out_of_memory
from agl_engine_torch._options import TorchOptions

QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
CALLS = [Triplet([n] * 30, [n + 1, 9, n] * 10) for n in range(8)]


def loss(index, logprobs, entropy):
    return (index - 2.5) * logprobs.sum() + 0.3 * entropy.sum()


def gradient(engine, calls):
    engine._learner.accumulate(calls, loss)
    return torch.cat([weight.grad.flatten() for weight in engine._learner.weights])


def holding_at_most(engine, monkeypatch, fits):
    """The device runs out late in a pass, once its cache and gradients have been written to."""
    states = engine._network.states

    def limited(tokens, *others):
        found = states(tokens, *others)
        if not fits(tokens):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return found

    monkeypatch.setattr(engine._network, "states", limited)


def test_budgets_follow_free_memory_unless_they_are_set():
    def budgets(gigabytes, **settings):
        config, options = transformers.Qwen2Config(**QWEN_7B), TorchOptions(**settings)
        return Budgets(options, config, torch.bfloat16, lambda: gigabytes * 10**9, on_cpu=False)

    large, small = budgets(64), budgets(8)
    assert large.cache_tokens()[0] > 64 * 4200 > 4 * small.cache_tokens()[0]
    assert sum(large.cache_tokens()) * large.cached_token_bytes < 64 * 10**9
    assert large.training_tokens()[1] > 4000 > 4 * small.training_tokens()[1]
    chosen = budgets(64, cache_tokens=100, micro_batch_tokens=50)
    assert (chosen.cache_tokens()[0], *chosen.training_tokens()) == (100, 50, 50)


@pytest.mark.parametrize(("free", "recomputes"), [(10**10, False), (10**5, True)])
async def test_layers_are_recomputed_only_when_memory_is_short(tiny, monkeypatch, free, recomputes):
    monkeypatch.setattr(_cpu.CPU, "memory", lambda _: free)
    calls, checkpoint = [], torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(
        "agl_engine_torch._fused.checkpoint", lambda *a, **k: calls.append(a) or checkpoint(*a, **k)
    )
    async with started(tiny) as engine:
        await engine.update([Triplet([5] * 10, [6] * 900)], loss)
    assert bool(calls) == recomputes


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_cpu, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert _cpu.CPU().memory() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert _cpu.CPU().memory() > 2**20


def test_the_cpus_own_error_counts_as_running_out():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value) and not is_out_of_memory(RuntimeError("a bug"))


async def test_training_that_runs_out_of_memory_takes_the_same_gradient(tiny, monkeypatch, caplog):
    calls = [*CALLS, *(Triplet([50 + n] * 3, [n] * 60) for n in range(4))]
    async with started(tiny, micro_batch_tokens=256) as engine:
        wanted = gradient(engine, calls)
        holding_at_most(engine, monkeypatch, lambda tokens: len(tokens) < 70 or tokens[0] == 0)
        torch.testing.assert_close(gradient(engine, calls), wanted, atol=1e-3, rtol=1e-4)
        assert "going on with 64 tokens" in caplog.text
        with pytest.raises(EngineError, match="lower context_length"):
            await engine.update([Triplet([5] * 10, [6] * 100)], loss)


async def test_sampling_that_runs_out_of_memory_gives_the_same_replies(tiny, monkeypatch, caplog):
    requests = [ChatRequest(say(f"{n} " * 20), max_tokens=6, seed=n) for n in range(48)]

    async def replies(engine):
        answers = await asyncio.gather(*map(engine.complete, requests))
        return [answer.choices[0].token_ids for answer in answers]

    async with started(tiny) as roomy, started(tiny) as tight:
        holding_at_most(tight, monkeypatch, lambda tokens: len(tokens) <= 40)
        assert await replies(tight) == await replies(roomy)
        assert "Sampling ran out of memory" in caplog.text
        holding_at_most(tight, monkeypatch, lambda _: False)
        with pytest.raises(EngineError, match="does not fit"):
            await tight.complete(requests[0])
        assert tight._worker.budgets.rows == roomy._worker.budgets.rows


async def test_logits_come_in_chunks_that_change_no_gradient(tiny, monkeypatch):
    wanted_json = {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}
    async with started(tiny) as engine:
        request = ChatRequest(say("?"), response_format=wanted_json, n=3, max_tokens=20)
        calls = CALLS + to_triplets(await engine.complete(request), 0.7)
        wanted, sizes = gradient(engine, calls), []
        monkeypatch.setattr(_scoring, "_CHUNK_LOGITS", 16 * 258)
        monkeypatch.setattr(_scoring, "_KEPT_LOGITS", 32 * 258)
        head = engine._network.plain.lm_head
        head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
        torch.testing.assert_close(gradient(engine, calls), wanted, atol=1e-3, rtol=1e-4)
    assert max(sizes) <= 16
    assert sum(sizes) > 1.5 * sum(len(call.response_ids) for call in calls)  # most are made twice


async def test_waiting_counts_as_queued_and_being_answered_does_not(tiny, monkeypatch):
    async with started(tiny) as engine:
        holding_at_most(engine, monkeypatch, lambda _: not time.sleep(0.05))
        engine._chat.end_ids.clear()
        engine._worker.budgets.rows = 1
        calls = [ChatRequest(say("Hi"), max_tokens=10, conversation=name) for name in "abb"]
        began = time.monotonic()
        first, *others = (asyncio.create_task(engine.complete(call)) for call in calls)
        await first
        assert engine.queued("b") >= 0.45  # while it is still in flight
        await asyncio.gather(*others)
        assert engine.queued("a") < 0.25 and engine.queued("unknown") == 0
        assert 0.95 <= engine.queued("b") < time.monotonic() - began - 0.45
