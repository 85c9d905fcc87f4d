"""Limits that follow the device's memory, and running out of it."""

import asyncio

import pytest
import torch
import transformers
from harness import say
from torch_harness import (
    as_loss,
    optimizer_of,
    runner_of,
    scheduler_of,
    started,
    to_triplets,
    update,
)

from agl.plugin import ChatRequest, EngineError, Triplet
from agl_engine_torch import _cpu
from agl_engine_torch._learner import logprobs as scoring
from agl_engine_torch._learner.limits import TrainingLimits
from agl_engine_torch._model.memory import (
    activation_bytes_per_token,
    is_out_of_memory,
    kv_bytes_per_token,
)
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._sampler.limits import SamplingLimits

QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
CALLS = [Triplet([n] * 30, [n + 1, 9, n] * 10) for n in range(8)]


def loss(index, logprobs, entropy):
    return (index - 2.5) * logprobs.sum() + 0.3 * entropy.sum()


def gradient(engine, calls):
    engine.learner._batcher.backward(calls, as_loss(loss))
    return torch.cat([weight.grad.flatten() for weight in optimizer_of(engine).weights])


def holding_at_most(engine, monkeypatch, fits):
    """The device runs out late in a pass, once its cache and gradients have been written to."""
    states = runner_of(engine).hidden_states

    def limited(tokens, *others):
        found = states(tokens, *others)
        if not fits(tokens):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return found

    monkeypatch.setattr(runner_of(engine), "hidden_states", limited)


def test_limits_follow_free_memory_unless_they_are_set():
    config = transformers.Qwen2Config(**QWEN_7B)
    kv = kv_bytes_per_token(config, torch.bfloat16)
    activations = activation_bytes_per_token(config, torch.bfloat16)

    def cache(gigabytes, chosen=None):
        options = TorchOptions(cache_tokens=chosen)
        return SamplingLimits(options, kv, lambda: gigabytes * 10**9, "cuda").cache_tokens()

    def training(gigabytes, chosen=None):
        return TrainingLimits(chosen, activations, lambda: gigabytes * 10**9, "cuda").tokens()

    assert cache(64)[0] > 64 * 4200 > 4 * cache(8)[0]
    assert sum(cache(64)) * kv < 64 * 10**9
    assert training(64)[1] > 4000 > 4 * training(8)[1]
    assert (cache(64, 100)[0], *training(64, 50)) == (100, 50, 50)


@pytest.mark.parametrize(("free", "recomputes"), [(10**10, False), (10**5, True)])
async def test_layers_are_recomputed_only_when_memory_is_short(tiny, monkeypatch, free, recomputes):
    monkeypatch.setattr(_cpu.CPU, "memory", lambda _: free)
    calls, checkpoint = [], torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(
        "agl_engine_torch._layers.llama.checkpoint",
        lambda *a, **k: calls.append(a) or checkpoint(*a, **k),
    )
    async with started(tiny) as engine:
        await update(engine, [Triplet([5] * 10, [6] * 900)], loss)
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
            await update(engine, [Triplet([5] * 10, [6] * 100)], loss)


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
        assert scheduler_of(tight).limits.max_sequences == scheduler_of(roomy).limits.max_sequences


async def test_logits_come_in_chunks_that_change_no_gradient(tiny, monkeypatch):
    wanted_json = {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}
    async with started(tiny) as engine:
        request = ChatRequest(say("?"), response_format=wanted_json, n=3, max_tokens=20)
        calls = CALLS + to_triplets(await engine.complete(request), 0.7)
        wanted, sizes = gradient(engine, calls), []
        monkeypatch.setattr(scoring, "_CHUNK_LOGITS", 16 * 258)
        monkeypatch.setattr(scoring, "_KEPT_LOGITS", 32 * 258)
        head = runner_of(engine).hf_model.lm_head
        head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
        torch.testing.assert_close(gradient(engine, calls), wanted, atol=1e-3, rtol=1e-4)
    assert max(sizes) <= 16
    assert sum(sizes) > 1.5 * sum(len(call.response_ids) for call in calls)  # most are made twice
