import asyncio
import copy
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers
from harness import save_tiny_model, say
from torch_harness import (
    as_loss,
    decoder_of,
    export,
    optimizer_of,
    runner_of,
    started,
    to_triplets,
    update,
)

from agl import UsageError
from agl.plugin import ChatRequest, EngineError, EngineSpec, RequestError, TokenRequest, Triplet
from agl_engine_torch import LearnerOptions, TorchLearner
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._options import TorchOptions

HELLO = ChatRequest(say("Hello"), max_tokens=8, temperature=0)


def discourage(index, logprobs, entropy):
    return logprobs.sum()


async def step(engine):
    return await update(engine, to_triplets(await engine.complete(HELLO), 0), discourage)


async def test_concurrent_calls_share_one_batch_and_one_prefix(tiny):
    async with started(tiny) as engine:
        before = runner_of(engine).forward_passes
        requests = [ChatRequest(say("x" * 200), max_tokens=30, seed=seed) for seed in range(16)]
        replies = await asyncio.gather(*map(engine.complete, requests))
        sampled = sum(reply.completion_tokens for reply in replies)
        assert decoder_of(engine).tokens_computed <= replies[0].prompt_tokens + sampled
        assert runner_of(engine).forward_passes - before < sampled / 4


async def test_a_reply_does_not_depend_on_its_batch_or_on_a_full_cache(tiny):
    requests = [ChatRequest(say(f"{n}" * n * 70), max_tokens=12, seed=n) for n in range(1, 10)]
    async with started(tiny) as engine:
        alone = [(await engine.complete(request)).choices[0].token_ids for request in requests]
    for cache_tokens in (8192, 700, 10):
        async with started(tiny, cache_tokens=cache_tokens) as engine:
            together = await asyncio.gather(*map(engine.complete, requests))
            assert [reply.choices[0].token_ids for reply in together] == alone
            assert decoder_of(engine)._capacity <= max(cache_tokens, 850)


async def test_a_history_that_fills_most_of_the_cache_is_read_once(tiny):
    async with started(tiny, cache_tokens=700) as engine:
        messages = say("x" * 400)
        for _ in range(3):
            reply = await engine.complete(ChatRequest(messages, max_tokens=2, temperature=0))
            messages = [*messages, reply.choices[0].message, *say("More.")]
        assert 350 < reply.prompt_tokens < 700
        assert decoder_of(engine).tokens_computed < 1.1 * reply.prompt_tokens


async def test_tokens_are_drawn_with_the_probabilities_reported(tiny):
    async with started(tiny) as engine:
        request = ChatRequest(say("?"), n=4000, max_tokens=1, temperature=0.5)
        choices = (await engine.complete(request)).choices
        narrow = await engine.complete(ChatRequest(say("?"), n=50, max_tokens=1, top_p=1e-6))
    counts = Counter((choice.token_ids[0], round(choice.logprobs[0], 3)) for choice in choices)
    for (_, logprob), count in counts.most_common(3):
        assert count / 4000 == pytest.approx(torch.tensor(logprob).exp().item(), abs=0.025)
    assert {c.token_ids[0] for c in narrow.choices} == {max(counts, key=lambda c: c[1])[0]}


async def test_no_prefix_cached_under_old_weights_is_used(tiny):
    async with started(tiny) as engine:
        before = await engine.complete(HELLO)
        await step(engine)
        after = await engine.complete(HELLO)
        (fresh,) = await engine.learner.logprobs(to_triplets(after, 0))
    assert (before.policy_version, after.policy_version) == (0, 1)
    assert after.choices[0].logprobs == pytest.approx(fresh, abs=1e-4)
    assert after.choices[0].logprobs != pytest.approx(before.choices[0].logprobs, abs=1e-2)


async def test_calls_in_flight_finish_before_an_update_and_new_ones_wait(tiny):
    long = ChatRequest(say("Hello"), max_tokens=60, temperature=0)
    async with started(tiny) as engine:
        undisturbed = await engine.complete(long)
        early, _, late = await asyncio.gather(
            engine.complete(long),
            update(engine, to_triplets(undisturbed, 0), discourage),
            engine.complete(long),
        )
    assert (early.policy_version, late.policy_version) == (0, 1)
    assert early.choices[0].logprobs == pytest.approx(undisturbed.choices[0].logprobs, abs=1e-4)


async def test_a_cancelled_call_stops_decoding(tiny):
    async with started(tiny) as engine:
        call = asyncio.create_task(engine.complete(ChatRequest(say("?"), n=8, max_tokens=900)))
        await asyncio.sleep(0.01)
        call.cancel()
        await engine.complete(HELLO)
        await engine.learner.keep_reference()  # waits for whatever is in flight
        assert decoder_of(engine).tokens_computed < 500


@pytest.mark.parametrize("lora", [True, False])
async def test_a_checkpoint_restores_weights_and_optimizer(tiny, tmp_path, lora):
    async with started(tiny, lora=lora) as first, started(tiny, lora=lora) as second:
        await step(first)
        await first.learner.save(tmp_path)
        await second.complete(HELLO)
        await second.learner.load(tmp_path)
        await step(first)
        await step(second)
        for ours, theirs in zip(
            optimizer_of(first).weights, optimizer_of(second).weights, strict=True
        ):
            assert torch.equal(ours, theirs)
        assert (await second.complete(HELLO)).policy_version == 2


@pytest.mark.parametrize("lora", [True, False])
async def test_a_checkpoint_exports_and_trains_further(tiny, tmp_path, lora):
    async with started(tiny, lora=lora) as engine:
        await step(engine)
        await engine.learner.save(tmp_path / "saved")
        trained = await engine.complete(HELLO)
    await export(tmp_path / "saved", tmp_path / "out")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    output = plain.generate(torch.tensor([trained.prompt_ids]), max_new_tokens=8, do_sample=False)
    assert output[0, trained.prompt_tokens :].tolist() == trained.choices[0].token_ids
    async with started(str(tmp_path / "saved")) as again:
        logprobs = (await again.complete(HELLO)).choices[0].logprobs
    assert logprobs == pytest.approx(trained.choices[0].logprobs, abs=1e-4)


@pytest.mark.parametrize("lora", [True, False])
async def test_the_reference_stays_where_it_was_kept(tiny, lora):
    async with started(tiny, lora=lora) as engine:
        triplets = to_triplets(await engine.complete(HELLO), 0)
        await engine.learner.keep_reference()
        await step(engine)
        (reference,) = await engine.learner.logprobs(triplets, reference=True)
        (current,) = await engine.learner.logprobs(triplets)
    assert reference == pytest.approx(triplets[0].logprobs, abs=1e-4)
    assert sum(current) < sum(reference) - 0.1


@pytest.mark.parametrize("lora", [True, False])
async def test_undo_restores_the_weights_and_the_moments_exactly(tiny, lora):
    def state(engine):
        return copy.deepcopy((optimizer_of(engine).weights, optimizer_of(engine).moments()))

    async with started(tiny, lora=lora) as engine:
        for version in (2, 5):  # before AdamW has moments, and after
            before, said = state(engine), await engine.complete(HELLO)
            await update(engine, to_triplets(said, 0), discourage, undoable=True)
            assert (await engine.complete(HELLO)).choices != said.choices
            await engine.learner.undo()
            torch.testing.assert_close(state(engine), before, atol=0, rtol=0)
            again = await engine.complete(HELLO)
            assert (again.choices, again.policy_version) == (said.choices, version)
            await step(engine)
        with pytest.raises(EngineError, match="no step to undo"):
            await engine.learner.undo()


async def test_the_learner_alone_takes_the_engines_step_and_writes_no_optimizer(tiny, tmp_path):
    options = LearnerOptions(precision="float32", learning_rate=2e-2)
    learner, calls = TorchLearner(EngineSpec(tiny, training=True), options), [Triplet([5], [6, 7])]
    await learner.close()  # before it has started
    await learner.start()
    await learner.step(calls, as_loss(discourage), rate_factor=0.5)
    await learner.write_weights(tmp_path)
    async with started(tiny) as engine:
        await update(engine, calls, discourage)
        assert await engine.learner.logprobs(calls) == await learner.logprobs(calls)
        with pytest.raises(UsageError, match="cannot load those of TorchLearner"):
            await engine.sampler.load(learner)
    await learner.close()
    assert {path.name for path in tmp_path.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }


async def test_an_engine_that_does_not_train_scores_as_a_teacher(tiny):
    engine = TorchEngine(EngineSpec(tiny), TorchOptions(precision="float32"))
    await engine.start()
    (call,) = to_triplets(await engine.complete(HELLO), 0)
    assert (await engine.learner.logprobs([call]))[0] == pytest.approx(call.logprobs, abs=1e-4)
    await engine.close()


async def test_the_sampler_alone_stops_at_an_id_and_refuses_an_unknown_policy(tiny):
    sampler = TorchEngine(EngineSpec(tiny), TorchOptions()).sampler
    await sampler.start()
    (whole,) = await sampler.sample(TokenRequest([5, 6], 8))
    (cut,) = await sampler.sample(TokenRequest([5, 6], 8, stop_ids=[whole.ids[2]]))
    assert (len(whole.ids), cut.ids) == (8, whole.ids[:3])
    with pytest.raises(RequestError, match="no policy 'critic'"):
        await sampler.sample(TokenRequest([5, 6], 8, policy="critic"))
    await sampler.close()


def test_importing_the_package_imports_no_torch():
    code = "import sys, agl_engine_torch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_gradients_are_clipped_and_a_nan_takes_no_step(tiny):
    async with started(tiny, max_grad_norm=0.01) as engine:
        assert (await step(engine))["grad_norm"] > 0.01
        moments = [state["exp_avg"].flatten() for state in optimizer_of(engine).moments().values()]
        assert torch.cat(moments).norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)
        before = await engine.complete(HELLO)
        with pytest.raises(EngineError, match="not finite"):
            await update(engine, to_triplets(before, 0), lambda i, p, h: p.sum() * torch.nan)
        assert await engine.complete(HELLO) == before


async def test_a_forced_tool_call_follows_its_schema(tiny):
    parameters = {
        "type": "object",
        "properties": {"unit": {"$ref": "#/$defs/unit"}},
        "required": ["unit"],
        "$defs": {"unit": {"enum": ["C", "F"]}},
    }
    tools = [{"type": "function", "function": {"name": n, "parameters": parameters}} for n in "ab"]
    async with started(tiny) as engine:
        for choice, names in (("required", "ab"), ({"function": {"name": "b"}}, "b")):
            (reply,) = (await engine.complete(ChatRequest(say("?"), tools, choice))).choices
            (call,) = reply.message["tool_calls"]
            assert reply.finish_reason == "tool_calls"
            assert call["function"]["name"] in names
            assert json.loads(call["function"]["arguments"])["unit"] in "CF"


async def test_a_bad_schema_fails_its_own_call_alone(tiny):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}
    async with started(tiny) as engine:
        bad, good = await asyncio.gather(
            engine.complete(ChatRequest(say("?"), response_format=wanted)),
            engine.complete(HELLO),
            return_exceptions=True,
        )
    assert isinstance(bad, RequestError)
    assert "nonsense" in str(bad)
    assert good.completion_tokens == 8


async def test_a_reply_stops_at_the_end_of_the_context(tiny):
    async with started(tiny, context_length=30) as engine:
        reply = await engine.complete(ChatRequest(say("Hello"), temperature=0))
    assert reply.prompt_tokens + reply.completion_tokens == 30
    assert reply.choices[0].finish_reason == "length"


async def test_a_model_with_missing_weights_is_refused(tmp_path):
    model = save_tiny_model(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"lacks \d+ weights"):
        async with started(model):
            pass


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this processor has no oneDNN")
async def test_onednn_takes_the_same_step_as_plain_multiplication(tiny, monkeypatch):
    results = []
    for onednn in (False, True):
        monkeypatch.setattr(
            "agl_engine_torch._layers.matmul._mkl_is_slow", lambda chosen=onednn: chosen
        )
        async with started(tiny) as engine:
            norm = (await step(engine))["grad_norm"]
            results.append([norm, *(await engine.complete(HELLO)).choices[0].logprobs])
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-3)


async def test_evaluating_in_bfloat16_keeps_a_small_adapters_effect(tiny, tmp_path):
    async with started(tiny, learning_rate=1e-5) as engine:
        await step(engine)
        await engine.learner.save(tmp_path / "saved")
    engine = TorchEngine(EngineSpec(str(tmp_path / "saved")), TorchOptions(precision="bfloat16"))
    await engine.start()
    learned = [p for name, p in runner_of(engine).model.named_parameters() if "lora_B" in name]
    await engine.close()
    assert learned and all(weight.dtype == torch.float32 and weight.any() for weight in learned)
