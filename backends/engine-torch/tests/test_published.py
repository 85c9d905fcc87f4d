"""Small random models, saved in the layouts that real ones are published in."""

import json
import shutil
from importlib import resources

import pytest
import safetensors.torch
import torch
import transformers
from harness import save_tiny_model, say
from torch_harness import (
    EXPERTS,
    MULTIMODAL,
    export,
    optimizer_of,
    save_multimodal,
    started,
    to_triplets,
    update,
)

from agl import UsageError
from agl.plugin import ChatRequest, Triplet
from agl_renderer import Chat

HELLO = ChatRequest(say("Hello"), max_tokens=6, temperature=0)
LLAMA_4 = {"num_local_experts": 2, "head_dim": 8, "intermediate_size_mlp": 32}
MIXTURES = EXPERTS | {"llama4_text": LLAMA_4}


async def step(engine):
    triplets = to_triplets(await engine.complete(HELLO), 0)
    return await update(engine, triplets, lambda _, logprobs, __: logprobs.sum())


def scores(model, answer):
    ids = answer.choices[0].token_ids
    logits = model(input_ids=torch.tensor([answer.prompt_ids + ids])).logits[0, -len(ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [*((name, True) for name in MULTIMODAL), ("mistral3", False), ("qwen3_5", False)],
)
async def test_the_text_half_samples_trains_resumes_and_exports(architecture, lora, tmp_path):
    model, saved = save_multimodal(tmp_path / "model", architecture), tmp_path / "saved"
    published = transformers.AutoModelForImageTextToText.from_pretrained(model)
    async with started(model, lora=lora) as first, started(model, lora=lora) as second:
        before = await first.complete(HELLO)
        assert before.choices[0].logprobs == pytest.approx(scores(published, before), abs=3e-4)
        await step(first)
        await first.learner.save(saved)
        trained = await first.complete(HELLO)
        assert trained.choices[0].logprobs != pytest.approx(scores(published, trained), abs=1e-2)
        await second.learner.load(saved)
        await step(first)
        await step(second)
        assert (await second.complete(HELLO)) == (await first.complete(HELLO))
    if lora:
        names = safetensors.torch.load_file(saved / "adapter_model.safetensors")
        assert not [name for name in names if "vis" in name or "projector" in name]
    await export(saved, tmp_path / "out")
    kind = "CausalLM" if architecture == "qwen3_5" else "ImageTextToText"
    exported = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(tmp_path / "out")
    assert trained.choices[0].logprobs == pytest.approx(scores(exported, trained), abs=3e-4)
    async with started(str(saved)) as again:
        logprobs = (await again.complete(HELLO)).choices[0].logprobs
    assert logprobs == pytest.approx(trained.choices[0].logprobs, abs=3e-4)


async def test_a_checkpoint_with_adapters_on_its_vision_encoder_resumes(tmp_path, monkeypatch):
    """Release 0.1 wrote such ones, and numbered the optimizer's moments to match."""
    model, saved = save_multimodal(tmp_path / "model", "gemma3"), tmp_path / "saved"
    async with started(model) as new:
        monkeypatch.setattr("agl_engine_torch._model.source.non_text_modules", lambda _: [])
        async with started(model) as old:
            assert len(optimizer_of(old).weights) > len(optimizer_of(new).weights)
            await step(old)
            await old.learner.save(saved)
            await new.learner.load(saved)
            await step(old)
            await step(new)
            assert await new.complete(HELLO) == await old.complete(HELLO)


async def test_another_models_checkpoint_is_refused(tiny, tmp_path):
    async with started(tiny) as engine:
        await engine.learner.save(tmp_path / "saved")
    deeper = save_tiny_model(tmp_path / "deeper", "llama", num_hidden_layers=3)
    async with started(deeper) as engine:
        with pytest.raises(UsageError, match="is not this model's"):
            await engine.learner.load(tmp_path / "saved")


@pytest.mark.parametrize("architecture", MIXTURES)
async def test_training_one_policy_of_a_mixture_changes_no_other(architecture, tmp_path):
    model = save_tiny_model(tmp_path / "model", architecture, **MIXTURES[architecture])

    async def said(engine):
        calls = [ChatRequest(say("Hi"), max_tokens=5, temperature=0, agent=name) for name in "abc"]
        return [(await engine.complete(call)).choices[0].logprobs for call in calls]

    async with started(model, policies=["a", "b"], weight_decay=0.1) as engine:
        for trained, policy in enumerate("ab"):
            before = await said(engine)
            call = Triplet([5, 6, 7], [8, 9], policy=policy)
            await update(engine, [call], lambda _, logprobs, __: logprobs.sum())
            after = await said(engine)
            same = [a == pytest.approx(b, abs=1e-5) for a, b in zip(before, after, strict=True)]
            assert same == [index != trained for index in range(3)]
        await engine.learner.save(tmp_path / "saved")
    await export(tmp_path / "saved", tmp_path / "out")
    async with started(str(tmp_path / "out/policy-2")) as merged:
        assert (await said(merged))[0] == pytest.approx(after[1], abs=3e-4)


def test_a_model_that_writes_no_text_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    transformers.CLIPConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="not a causal language model"):
        Chat(str(tmp_path))


def test_mistral_loads_beside_mistral_common(tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = json.loads((resources.files("mistral_common") / "data/tekken_240911.json").read_text())
    tekken["vocab"] = tekken["vocab"][:2000]
    tekken["config"] |= {"default_vocab_size": 3000, "num_vocab_tokens": 2000}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    transformers.MistralConfig().save_pretrained(tmp_path)
    text = "The 12 QUICK foxes/dogs aren't hereNow."
    wanted = Tekkenizer.from_file(tmp_path / "tekken.json").encode(text, bos=False, eos=False)
    for _ in ("tekken.json alone", "beside tokenizer.json"):
        chat = Chat(str(tmp_path))
        prompt = chat.renderer.render(ChatRequest(say(text)))
        assert prompt.text == f"<s>[INST]{text}[/INST]"
        assert prompt.ids == [1, 3, *wanted, 4]
        assert chat.end_ids == {2}
        chat.tokenizer.save_pretrained(tmp_path)
