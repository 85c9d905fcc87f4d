"""Vision-language models, against plain transformers on each call alone."""

import asyncio
import base64
import dataclasses
import functools
import io
import re

import peft
import pytest
import torch
import transformers
from harness import picture, say, showing
from PIL import Image
from torch_harness import export, runner_of, save_seeing, scheduler_of, started, to_triplets, update

from agl import UsageError
from agl.plugin import ChatRequest, EngineError, EngineSpec, RequestError
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._options import TorchOptions
from agl_renderer import Chat, Renderer
from agl_renderer._vision import _without_video

FIRST, TWIN, SECOND = picture(1), picture(2), picture(3, (16, 40))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name: save_seeing(tmp_path_factory.mktemp(name), name))


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def processor_of(folder):
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    return _without_video(kind).from_pretrained(folder)


def plain_logprobs(model, processor, call):
    """From the pixels, with nothing of the engine's."""
    ids, images = torch.tensor([call.prompt_ids + call.response_ids]), [*map(opened, call.images)]
    inputs = {}
    if images:
        text = [processor.image_token * len(images)]
        inputs = dict(processor(text=text, images=[images], return_tensors="pt"))
        del inputs["input_ids"], inputs["attention_mask"]
    is_image = (ids == model.config.image_token_id).long()
    inputs |= {name: is_image for name in inputs if name.endswith("token_type_ids")}
    logits = model(input_ids=ids, **inputs).logits[0, len(call.prompt_ids) - 1 : -1]
    return logits.log_softmax(-1).gather(1, torch.tensor(call.response_ids)[:, None])[:, 0]


async def rollout(engine, first, seed):
    """Three turns, with an image in the first and in the last."""
    calls, messages, images = [], [], []
    for content, shown in ((showing(first), [first]), ("Go on.", []), (showing(SECOND), [SECOND])):
        messages, images = messages + say(content), images + shown
        request = ChatRequest(messages, max_tokens=4, seed=seed, conversation=str(seed))
        answer = await engine.complete(request)
        calls += [dataclasses.replace(each, images=images) for each in to_triplets(answer, 1.0)]
        messages = [*messages, answer.choices[0].message]
    return calls


def without_trees(monkeypatch):
    monkeypatch.setattr("agl_engine_torch._model.fast_paths._enable_tree_attention", lambda *_: {})


@pytest.mark.parametrize(
    ("architecture", "trees"),
    [
        ("idefics3", True),
        ("qwen2_5_vl", True),
        ("qwen3_vl", True),
        ("gemma3", True),
        ("qwen3_5", False),
        ("qwen3_vl", False),
    ],
)
async def test_logprobs_and_gradient_are_those_of_each_call_alone(
    architecture, trees, seeing, tmp_path, monkeypatch
):
    folder = seeing(architecture)
    if not trees:
        without_trees(monkeypatch)
    async with started(folder, micro_batch_tokens=150) as engine:
        assert runner_of(engine).supports_trees == trees
        scheduler_of(engine).limits.max_prefill_tokens = 20  # which ends in the middle of an image
        for name, weight in runner_of(engine).model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)
        engine._model.clear_caches()
        groups = [rollout(engine, first, seed) for seed, first in enumerate([FIRST, FIRST, TWIN])]
        calls = [call for calls in await asyncio.gather(*groups) for call in calls]
        calls += to_triplets(await engine.complete(ChatRequest(say("Hi"), max_tokens=4)), 1.0)
        assert calls[0].prompt_ids == calls[6].prompt_ids and calls[0].images != calls[6].images
        await engine.learner.save(tmp_path)
        scored, ours = await engine.learner.logprobs(calls), {}
        for name, weight in runner_of(engine).model.named_parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(
                    lambda weight, name=name: ours.update({name: weight.grad.clone()})
                )
        metrics = await update(engine, calls, lambda n, logprobs, _: (n % 3 - 0.7) * logprobs.sum())
        assert engine._model.vision.images_encoded == 3
    if trees:
        assert metrics["tokens_computed"] < 0.7 * sum(len(call.prompt_ids) for call in calls)

    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    adapted, processor = base, processor_of(folder)
    if architecture == "qwen3_5":  # whose adapter is named after its text half
        adapted = transformers.AutoModelForCausalLM.from_pretrained(folder)
        base.model.language_model = adapted.model
    model = peft.PeftModel.from_pretrained(adapted, tmp_path, is_trainable=True)
    for n, call in enumerate(calls):
        wanted = plain_logprobs(base.eval(), processor, call)
        assert call.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
        assert scored[n] == pytest.approx(wanted.tolist(), abs=1e-4)
        ((n % 3 - 0.7) * wanted.sum()).backward()
    theirs = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}
    assert ours.keys() == theirs.keys()
    assert not [name for name in ours if re.search("vis|connector|projector", name)]
    found, wanted = (torch.cat([each[name].flatten() for name in ours]) for each in (ours, theirs))
    assert (found - wanted).norm() < 1e-4 * wanted.norm()
    swapped = plain_logprobs(base, processor, dataclasses.replace(calls[0], images=[TWIN]))
    assert calls[0].logprobs != pytest.approx(swapped.tolist(), abs=1e-3)


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_prompt_has_the_tokens_that_the_processor_gives_it(architecture, seeing):
    folder = seeing(architecture)
    engine, processor = TorchEngine(EngineSpec(folder), TorchOptions()), processor_of(folder)
    reply = {"role": "assistant", "content": "Noise."}
    ours = [*say(showing(FIRST)), reply, *say(showing(SECOND, "And\n")[::-1])]
    parts = [[{"type": "image"}, showing(FIRST)[1]], [showing("", "And\n")[1], {"type": "image"}]]
    text = processor.tokenizer.apply_chat_template(
        [*say(parts[0]), reply, *say(parts[1])], add_generation_prompt=True, tokenize=False
    )
    wanted = processor(text=[text], images=[[opened(FIRST), opened(SECOND)]])["input_ids"][0]
    call = engine.encode(ChatRequest(ours), reply)
    assert (call.prompt_ids, call.images) == (list(wanted), [FIRST, SECOND])
    assert engine.decode(call.response_ids) == "Noise.<|im_end|>"

    function = {"name": "look", "arguments": "{}"}
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    result = {"role": "tool", "tool_call_id": "1", "content": showing(FIRST)}
    shown = engine.decode(
        engine.encode(ChatRequest([*say("Go"), calling, result]), reply).prompt_ids
    )
    alone = engine.decode(engine.encode(ChatRequest(say(showing(FIRST))), reply).prompt_ids)
    assert alone.partition("user\n")[2].partition("<|im_end|>")[0] in shown.partition("<tool_r")[2]


async def test_what_would_cut_or_lose_an_image_is_refused(seeing, tiny):
    async with started(seeing("idefics3"), context_length=300) as engine:
        for content, code, words in (
            (showing(FIRST) * 4, "context_length_exceeded", "the context holds 300"),
            (showing(FIRST, "<image> And?"), "invalid_image", "holds '<image>'"),
            ("An <image> tag", "invalid_image", "holds '<image>'"),
            (showing("https://example.invalid/a.png"), "invalid_image", "image_hosts"),
            (showing(FIRST[:200]), "invalid_image", "broken"),
        ):
            with pytest.raises(RequestError, match=words) as refusal:
                await engine.complete(ChatRequest(say(content)))
            assert (refusal.value.code, refusal.value.status) == (code, 400)
        coarse = [{"type": "image_url", "image_url": {"url": FIRST, "detail": "low"}}]
        answer = await engine.complete(ChatRequest(say(coarse), max_tokens=2))
        assert answer.ignored == ["image_url.detail"]
        with pytest.raises(EngineError, match="must keep its `images`"):
            await engine.learner.logprobs(calls := to_triplets(answer, 1.0))
    async with started(tiny) as engine:
        with pytest.raises(RequestError, match="takes only text"):
            await engine.complete(ChatRequest(say(showing(FIRST))))
        with pytest.raises(EngineError, match="takes only text"):
            await engine.learner.logprobs([dataclasses.replace(calls[0], images=[FIRST])])


def test_an_engine_that_only_renders_refuses_images_by_name(seeing):
    with pytest.raises(RequestError, match="the vllm, verl and tinker paths take only text"):
        Chat(seeing("idefics3")).renderer.render(ChatRequest(say(showing(FIRST))))


def test_a_template_that_reads_only_parts_loses_no_text(seeing):
    tokenizer = transformers.AutoTokenizer.from_pretrained(seeing("idefics3"))
    parts = "{% for p in m.content %}{{ p.text }}{% endfor %}"
    tokenizer.chat_template = "{% for m in messages %}" + parts + "<|im_end|>{% endfor %}"
    prompt = Renderer(tokenizer, [tokenizer.eos_token_id]).render(ChatRequest(say("Hello")))
    assert prompt.text == "Hello<|im_end|>"


async def test_a_model_whose_images_the_engine_would_misplace_is_refused(seeing, monkeypatch):
    monkeypatch.setattr("agl_engine_torch._model.vision._attending_ahead", lambda _: set())
    async with started(seeing("gemma3")) as engine:
        for _ in range(2):
            with pytest.raises(RequestError, match="does not give the model's own output"):
                await engine.complete(ChatRequest(say(showing(FIRST))))


@pytest.mark.parametrize(
    ("architecture", "lora", "settings"),
    [
        ("idefics3", True, {"do_image_splitting": "False"}),
        ("qwen3_5", False, {"max_pixels": "128"}),
    ],
)
async def test_a_checkpoint_and_its_export_see_as_they_did_in_training(
    architecture, lora, settings, seeing, tmp_path
):
    folder, saved, out = seeing(architecture), tmp_path / "saved", tmp_path / "out"
    request = ChatRequest(say(showing(FIRST)), max_tokens=3)
    async with started(folder, image_processor=settings, lora=lora) as engine:
        (call,) = to_triplets(await engine.complete(request), 1.0)
        call = dataclasses.replace(call, images=[FIRST])
        await update(engine, [call], lambda _, logprobs, entropies: -logprobs.sum())
        (trained,) = await engine.learner.logprobs([call])
        await engine.learner.save(saved)
    assert sum(trained) > sum(call.logprobs)
    again = TorchEngine(EngineSpec(str(saved)), TorchOptions())
    usual = TorchEngine(EngineSpec(folder), TorchOptions())
    assert again.count_tokens(request) == len(call.prompt_ids) < usual.count_tokens(request)
    await export(saved, out)
    model = transformers.AutoModelForImageTextToText.from_pretrained(out)
    exported = plain_logprobs(model, processor_of(out), call)
    assert exported.tolist() == pytest.approx(trained, abs=1e-4)


def test_a_setting_that_the_processor_would_pass_over_is_refused(seeing):
    with pytest.raises(UsageError, match="has no 'splitting'"):
        TorchEngine(EngineSpec(seeing("idefics3")), TorchOptions(image_processor={"splitting": 0}))
