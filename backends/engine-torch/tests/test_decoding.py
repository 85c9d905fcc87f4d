"""However rows come and go, and whichever path decodes them, the tokens must be the model's."""

import asyncio
import logging
import random

import pytest
import torch
import transformers
from harness import save_tiny_model, say
from torch_harness import (
    LINEAR_ATTENTION,
    WIDE,
    decoder_of,
    runner_of,
    started,
    to_triplets,
)

from agl.plugin import ChatRequest, TokenRequest
from agl_engine_torch._layers import cpu, elementwise
from agl_engine_torch._layers.attention import UnsupportedError
from agl_engine_torch._model import fast_paths
from agl_engine_torch._sampler import cuda_graphs
from agl_engine_torch._sampler.sampling import SamplingParams, sample_tokens
from agl_engine_torch._sampler.sequence import Sequence


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    return save_tiny_model(
        tmp_path_factory.mktemp("wide"), "qwen2", sliding_window=40, **layers, **WIDE
    )


async def crowd(engine, rollouts=20):
    """Agents that start at other times, share prompts, and come back for more turns."""

    async def rollout(number):
        draws, calls = random.Random(number), []
        messages = say("abc"[number % 3] * (10, 60, 200)[number % 3])
        for _ in range(draws.randint(1, 3)):
            length, temperature = draws.choice([1, 4, 15, 45]), draws.choice([0, 0.3, 1])
            request = ChatRequest(messages, max_tokens=length, temperature=temperature, seed=number)
            answer = await engine.complete(request)
            calls += to_triplets(answer, temperature)
            messages = [*messages, {"role": "assistant", "content": "ok"}, *say(str(number % 5))]
        return calls

    calls = [call for each in await asyncio.gather(*map(rollout, range(rollouts))) for call in each]
    for call, scored in zip(calls, await engine.learner.logprobs(calls), strict=True):
        assert call.logprobs == pytest.approx(scored, abs=3e-4)
    return calls


# With a roomy cache, the test of replays covers the plain kernels.
@pytest.mark.parametrize(("compiled", "cache_tokens"), [(True, None), (True, 450), (False, 450)])
async def test_rows_that_come_and_go_get_the_trainers_probabilities(wide, compiled, cache_tokens):
    async with started(wide, compile=compiled, cache_tokens=cache_tokens) as engine:
        await crowd(engine)


async def test_rows_wait_for_room_in_the_blocks(wide, monkeypatch):
    monkeypatch.setattr(
        "agl_engine_torch._sampler.limits.SamplingLimits.cache_tokens", lambda _: (9999, 700)
    )
    async with started(wide) as engine:
        await crowd(engine)
        assert decoder_of(engine)._blocks.positions.numel() <= 700


async def test_the_layout_is_grown_and_seldom_built(tiny):
    async with started(tiny) as engine:
        engine.chat.end_ids.clear()
        answer = await engine.complete(ChatRequest(say("x" * 200), n=8, max_tokens=150))
        assert answer.completion_tokens == 8 * 150
        assert decoder_of(engine)._blocks.builds <= 4


@pytest.mark.parametrize("compiled", [True, False])
async def test_a_replayed_step_needs_nothing_but_its_numbers(wide, compiled, monkeypatch):
    """What a CUDA graph asks of a step: padded shapes that recur, and tensors that stay put."""
    monkeypatch.setattr(cuda_graphs, "capture", lambda step, _: (step, None))
    async with started(wide, compile=compiled) as engine:
        (graphs := decoder_of(engine).graphs).enabled = True
        await crowd(engine)
        assert graphs.enabled and graphs.replays > 10


@pytest.mark.parametrize("compiled", [True, False])
async def test_the_padding_of_a_step_repeats_its_last_row(wide, compiled):
    """A replay is checked on every row, so none may be left as uninitialised memory."""
    seqs = [Sequence([5, token]) for token in range(9)]
    async with started(wide, compile=compiled) as engine:
        (decoder := decoder_of(engine)).graphs.enabled = True
        with torch.inference_mode():
            decoder.step(seqs)
            for seq in seqs:
                seq.tokens.append(7)
            logits = decoder.step(seqs).logits
    assert len(logits) == 12
    torch.testing.assert_close(logits[11], logits[8])


async def test_a_capture_that_fails_leaves_the_plain_step(tiny, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "capture", lambda step, _: (lambda: -step(), None))
    async with started(tiny) as engine:
        (graphs := decoder_of(engine).graphs).enabled = True
        await crowd(engine, 3)
    assert graphs.replays == 0 and "a replay changes the output" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("qwen3_5_text", LINEAR_ATTENTION),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mistral", {"sliding_window": 40}),
    ],
)
async def test_a_model_that_takes_no_tree_decodes_in_a_batch(
    architecture, config, tmp_path, monkeypatch
):
    def refuse(*_):
        raise UnsupportedError("the test says so")

    monkeypatch.setattr(fast_paths, "_probe", refuse)
    async with started(save_tiny_model(tmp_path, architecture, **config)) as engine:
        decoder, before = decoder_of(engine), runner_of(engine).forward_passes
        request = ChatRequest(say("y" * 100), n=8, max_tokens=10)
        answers = await asyncio.gather(engine.complete(request), engine.complete(request))
        # Before transformers had this class, each hybrid's cache was its own, and took no batch.
        if architecture == "mistral" or hasattr(transformers.cache_utils, "LinearAttentionLayer"):
            assert runner_of(engine).forward_passes - before <= 1 + 2 * 9
        assert decoder.tokens_computed <= answers[0].prompt_tokens + 16 * 9
        await crowd(engine, 9)


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma2"])
async def test_sinks_and_caps_decode_from_one_reading_of_a_prompt(architecture, tmp_path):
    model = save_tiny_model(tmp_path, architecture, head_dim=8, num_local_experts=4)
    async with started(model) as engine:
        before = runner_of(engine).forward_passes
        answer = await engine.complete(ChatRequest(say("y" * 100), n=16, max_tokens=10))
        assert runner_of(engine).forward_passes - before == 10
        assert decoder_of(engine).tokens_computed <= answer.prompt_tokens + 16 * 9


async def test_a_long_evaluation_does_not_grow_the_cache(tiny):
    async with started(tiny) as engine:
        for number in range(20):
            await engine.complete(ChatRequest(say(f"{number}" + "x" * 500), max_tokens=1))
        assert decoder_of(engine).tokens_held <= 4096


async def test_prompts_of_one_token_are_read_and_decoded(tiny):
    async with started(tiny) as engine:
        decoder = decoder_of(engine)
        with torch.inference_mode():
            first = decoder.step([Sequence([5]), Sequence([5, 6])]).logits
            again = decoder.step([Sequence([5]), Sequence([5, 6, 7])]).logits
            last = decoder.step([Sequence([5, 6])]).logits
    torch.testing.assert_close((again[0], last[0]), (first[0], first[1]))


@pytest.mark.parametrize("top_p", [1, 0.999, 0.6])
def test_a_draw_inverts_the_running_sum_of_its_nucleus(top_p):
    logits = 2 * torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    forbidden = torch.arange(1000) % 7 < 3
    forbidden[[0, -1]] = True
    uniforms = [0, 1 - 2**-53, *(random.Random(n).random() for n in range(200))]
    found = sample_tokens(
        logits.clone(), [SamplingParams(1, 0.8, top_p, forbidden, each) for each in uniforms]
    )
    weights = (logits[1] / 0.8).masked_fill(forbidden, -torch.inf).softmax(0).double()
    logprobs, (ranked, order) = weights.log(), weights.sort(descending=True)
    if top_p < 1:
        weights[order[1:][ranked.cumsum(0)[:-1] >= top_p]] = 0
    bounds = weights.cumsum(0)
    targets = torch.tensor(uniforms, dtype=torch.float64) * bounds[-1]
    tokens = torch.searchsorted(bounds, targets, right=True)
    assert [token for token, _ in found] == tokens.tolist()
    assert [logprob for _, logprob in found] == pytest.approx(logprobs[tokens].tolist(), abs=1e-5)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
async def test_no_compiler_is_needed(wide, compiler, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpu, "load", cpu.load.__wrapped__)
    with caplog.at_level(logging.INFO, "agl"):
        async with started(wide) as engine:
            await crowd(engine, 3)
    assert "without the compiled CPU kernels" in caplog.text


def test_torch_compile_is_used_only_where_it_gives_the_same_results(monkeypatch, caplog):
    real, device = torch.compile, torch.device("cpu")
    monkeypatch.setattr(torch, "compile", lambda f, **k: real(f, backend="aot_eager", **k))
    working = elementwise.ElementwiseOps()
    assert (
        working.compile(device, torch.float32)
        and working.silu_and_mul is not elementwise.silu_and_mul
    )
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *a: 2 * f(*a))
    broken = elementwise.ElementwiseOps()
    assert (
        not broken.compile(device, torch.float32)
        and broken.silu_and_mul is elementwise.silu_and_mul
    )
    assert "torch.compile does not work here" in caplog.text


async def test_unrelated_prompts_of_mixed_lengths_take_little_more_than_their_own_room(tiny):
    draws, in_flight = random.Random(0), asyncio.Semaphore(32)
    lengths = [draws.randint(60, 260) for _ in range(160)]

    async def call(length):
        async with in_flight:
            ids = draws.choices(range(250), k=length)
            await engine.sampler.sample(TokenRequest(ids, draws.randint(4, 12)))
            return decoder_of(engine)._blocks.positions.numel() + decoder_of(engine).tokens_held

    async with started(tiny) as engine:
        held = await asyncio.gather(*map(call, lengths))
    assert max(held) < 5 * 32 * sum(lengths) / len(lengths)
