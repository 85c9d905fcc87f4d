"""The tree must give what plain transformers gives, one row at a time."""

import asyncio

import peft
import pytest
import torch
import transformers
from harness import SMOL, save_tiny_model, say
from torch_harness import (
    CAN_COMPILE,
    EXPERTS,
    LINEAR_ATTENTION,
    WIDE,
    as_loss,
    optimizer_of,
    runner_of,
    started,
    to_triplets,
    update,
)

from agl.plugin import ChatRequest
from agl_engine_torch._layers import cpu
from agl_engine_torch._model.packing import pack

GRANITE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 96}
GRANITE |= {"position_embedding_type": "rope", "mamba_n_heads": 4, "attention_multiplier": 0.1}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 0.5}
GEMMA_4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 |= {"head_dim": 8, "global_head_dim": 16, "sliding_window": 6, "num_kv_shared_layers": 2}
GEMMA_4 |= {"vocab_size_per_layer_input": 258, "final_logit_softcapping": 3.0}
ARCHITECTURES = {
    "llama": (True, {"attention_dropout": 0.5}),
    "qwen2": (True, {}),
    "qwen3": (True, {"head_dim": 8}),
    "gpt2": (True, {}),
    "mistral": (True, {"sliding_window": 6}),
    "gemma3_text": (
        True,
        {
            "head_dim": 8,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "gemma2": (True, {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 0.5}),
    "gpt_oss": (True, EXPERTS["gpt_oss"] | {"sliding_window": 6}),
    "gemma4_text": (True, GEMMA_4),
    "qwen3_moe": (True, EXPERTS["qwen3_moe"]),
    "granitemoehybrid": (True, GRANITE),
    "qwen3_5_text": (False, LINEAR_ATTENTION),
    "bloom": (False, {}),
    "lfm2": (False, {"layer_types": ["conv", "full_attention"]}),
}
FUSED = {"llama", "qwen2", "qwen3", "mistral", "granitemoehybrid"}


async def conversations(engine, temperature=0.7):
    """Two groups, with second turns that continue and that rewrite their history."""

    async def call(messages, n):
        request = ChatRequest(messages, n=n, max_tokens=7, temperature=temperature, seed=n)
        return await engine.complete(request)

    firsts = await asyncio.gather(call(say("Name a fruit."), 3), call(say("Name a river."), 2))
    seconds = await asyncio.gather(
        call([*say("Name a fruit."), firsts[0].choices[0].message, *say("More.")], 2),
        call([*say("Name a fruit."), {"role": "assistant", "content": "Fig"}, *say("More.")], 1),
    )
    return [t for completion in (*firsts, *seconds) for t in to_triplets(completion, temperature)]


def loss(index, logprobs, entropy):
    return (index - 2.5) * logprobs.sum() + 0.3 * entropy.sum()


def row_scores(model, triplet):
    ids = torch.tensor([triplet.prompt_ids + triplet.response_ids])
    logits = model(input_ids=ids).logits[0, len(triplet.prompt_ids) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / triplet.temperature)
    return distribution.log_prob(torch.tensor(triplet.response_ids)), distribution.entropy()


def distinct_tokens(triplets):
    rows = [t.prompt_ids + t.response_ids[:-1] for t in triplets]
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


async def check_against_rows(engine, model, folder, *, lora=True):
    await update(engine, await conversations(engine), loss)  # an adapter starts as zero
    triplets = await conversations(engine)
    await engine.learner.save(folder)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        model if lora else folder, dtype=torch.float32, attn_implementation="eager"
    )
    if lora:
        plain = peft.PeftModel.from_pretrained(plain, folder, is_trainable=True)
    plain.eval()
    expected = 0.0
    for index, (triplet, trainer) in enumerate(
        zip(triplets, await engine.learner.logprobs(triplets), strict=True)
    ):
        logprobs, entropy = row_scores(plain, triplet)
        assert triplet.logprobs == pytest.approx(logprobs.tolist(), abs=3e-4)
        assert triplet.logprobs == pytest.approx(trainer, abs=3e-4)
        part = loss(index, logprobs, entropy)
        part.backward()
        expected += part.item()

    metrics = engine.learner._batcher.backward(triplets, as_loss(loss))

    assert metrics["loss"] == pytest.approx(expected, rel=1e-4, abs=1e-2)
    rows = torch.cat([p.grad.flatten() for p in plain.parameters() if p.requires_grad])
    tree = torch.cat([p.grad.flatten() for p in optimizer_of(engine).weights])
    assert rows.norm() > 0.1
    assert (tree - rows).norm() / rows.norm() < 2e-4
    return triplets, metrics


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_logprobs_loss_and_gradients_equal_plain_rows(architecture, tmp_path, caplog):
    supports_trees, config = ARCHITECTURES[architecture]
    model = save_tiny_model(tmp_path / "model", architecture, **config)
    async with started(model) as engine:
        triplets, metrics = await check_against_rows(engine, model, tmp_path / "saved")
        assert bool(runner_of(engine).fused) == (architecture in FUSED)
    assert (metrics["tokens_computed"] == distinct_tokens(triplets)) == supports_trees
    assert ("cannot take a tree mask" in caplog.text) != supports_trees
    assert "does not work here" not in caplog.text


@pytest.mark.parametrize(
    ("architecture", "compiled"),
    [
        *(
            (name, True)
            for name in ("qwen2", "qwen3", "mistral", "granitemoehybrid", "gemma3_text")
        ),
        ("qwen3", False),
    ],
)
async def test_compiled_kernels_and_their_fallback_equal_plain_rows(
    architecture, compiled, tmp_path
):
    model = save_tiny_model(
        tmp_path / "model", architecture, **ARCHITECTURES[architecture][1] | WIDE
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    for (
        weight
    ) in loaded.parameters():  # norms start as ones and biases as zeros, which hide a mix-up
        weight.data += (weight.ndim == 1) * 0.2 * torch.randn_like(weight)
    loaded.save_pretrained(model)
    async with started(model, compile=compiled) as engine:
        assert runner_of(engine).uses_cpu_kernels == (compiled and CAN_COMPILE)
        await check_against_rows(engine, model, tmp_path / "saved")
        await engine.complete(ChatRequest(say("Hi"), max_tokens=2, seed=0))
        made = runner_of(engine).switch.cached.values()
    in_one_call = any(isinstance(each, cpu.PackedDecoder) for each in made)
    assert in_one_call == (compiled and CAN_COMPILE and architecture in FUSED)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3"])
async def test_sinks_and_norms_train_with_all_other_weights(architecture, tmp_path):
    model = save_tiny_model(
        tmp_path / "model", architecture, **ARCHITECTURES[architecture][1] | WIDE
    )
    async with started(model, lora=False, learning_rate=1e-3) as engine:
        await check_against_rows(engine, model, tmp_path / "saved", lora=False)


@pytest.mark.parametrize(
    "options",
    [
        {"lora": False},
        {"micro_batch_tokens": 1},
        {"gradient_checkpointing": True},
        {"lora": False, "gradient_checkpointing": True, "micro_batch_tokens": 40},
        {"cache_tokens": 30},
    ],
    ids=str,
)
async def test_memory_settings_change_no_result(tiny, tmp_path, options):
    async with started(tiny, **options) as engine:
        await check_against_rows(engine, tiny, tmp_path, lora=options.get("lora", True))


@pytest.mark.slow
async def test_a_real_model_matches_plain_rows_and_computes_each_token_once(tmp_path):
    async with started(SMOL, learning_rate=1e-4) as engine:
        triplets, metrics = await check_against_rows(engine, SMOL, tmp_path)
    unshared = sum(len(t.prompt_ids) + len(t.response_ids) - 1 for t in triplets)
    assert metrics["tokens_computed"] == distinct_tokens(triplets) < unshared / 3


async def test_constrained_replies_train_on_the_distribution_that_sampled_them(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    async with started(tiny) as engine:
        request = ChatRequest(say("?"), response_format=wanted, n=4, max_tokens=20, temperature=0.5)
        free = await engine.complete(ChatRequest(say("?"), max_tokens=5))
        triplets = to_triplets(await engine.complete(request), 0.5) + to_triplets(free, 1.0)
        for triplet, trainer in zip(triplets, await engine.learner.logprobs(triplets), strict=True):
            assert triplet.logprobs == pytest.approx(trainer, abs=1e-4)
        assert triplets[0].logprobs[0] == pytest.approx(0)  # only "{" may start it
        assert 0 < (await update(engine, triplets, loss))["grad_norm"] < 1e4


async def test_mixed_precision_stays_close_and_trains_float32_weights(tiny):
    async with started(tiny, precision="bfloat16") as engine:
        triplets = await conversations(engine)
        for triplet, trainer in zip(triplets, await engine.learner.logprobs(triplets), strict=True):
            assert triplet.logprobs == pytest.approx(trainer, abs=0.15)
        assert (await update(engine, triplets, loss))["grad_norm"] > 0
        assert {weight.dtype for weight in optimizer_of(engine).weights} == {torch.float32}
        assert runner_of(engine).hf_model.lm_head.weight.dtype == torch.bfloat16


async def test_bfloat16_does_not_round_the_likeliest_logits(tiny):
    async with started(tiny, precision="bfloat16") as engine:
        states = (10 * torch.randn(5, 32)).bfloat16()
        exact = states.float() @ runner_of(engine).hf_model.lm_head.weight.float().T
        logits = runner_of(engine).logits(states)
    assert (exact.bfloat16() - exact).abs().max() > 0.03
    torch.testing.assert_close(logits.topk(8).values, exact.topk(8).values)


@pytest.mark.parametrize("budget", [1, 7, 12, 1000])
def test_every_row_is_packed_once_whatever_the_budget(budget):
    rows = [[1, 2, 3], [1, 2, 3], [1, 2], [1, 2, 4, 5], [9], [1, 7, 7, 7, 7], [9, 2, 3]]
    packs = list(pack(dict(enumerate(rows)), budget))
    unpacked = [
        (i, [p.tokens[place] for place in path]) for p in packs for i, path in p.paths.items()
    ]
    assert sorted(unpacked) == list(enumerate(rows))
    assert all(len(p.tokens) <= max(budget, 10) for p in packs)
