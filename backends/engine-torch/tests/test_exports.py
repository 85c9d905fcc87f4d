"""What a run began with is what it goes on with, and what goes out."""

import asyncio
import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from chat_templates import source
from harness import Stored, ask, save_tiny_model, say
from torch_harness import export, save_adapter, started

import agl
from agl._training.export import export as export_run
from agl_renderer import Chat

CHAT = {"messages": [*say("Hi"), {"role": "assistant", "content": "ok"}]}
BASE, ADAPTER = "acme/base", "acme/adapter"


def says_hi(task, llm):
    return float(len(ask(llm, "Hi", max_tokens=3)))


def train(model, run, steps=1, **settings):
    usual = {"algorithm": "sft", "chats": True, "adapters": [], "precision": "float32"}
    agl.Trainer(model=str(model), run=run, steps=steps, **usual | settings).fit(says_hi, [CHAT])


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


async def test_each_policys_export_stops_where_its_turn_ends(tmp_path):
    model = tmp_path / "model"
    save_tiny_model(model, "llama", eos_token_id=0)
    edit(model / "tokenizer_config.json", eos_token="!")  # whose id is 0
    edit(model / "generation_config.json", repetition_penalty=1.1, do_sample=True, temperature=0.7)
    async with started(str(model), policies=["a", "b"]) as engine:
        await engine.learner.save(tmp_path / "saved")
    for adapter in (True, False):
        await export(tmp_path / "saved", out := tmp_path / f"{adapter}", adapter=adapter)
        for policy in ("policy-1", "policy-2"):
            config = transformers.GenerationConfig.from_pretrained(out / policy)
            assert (config.eos_token_id, config.temperature) == ([257, 0], 0.7)
            assert config.repetition_penalty in (None, 1)
    merged = transformers.AutoModelForCausalLM.from_pretrained(out / "policy-2")
    assert (merged.config.eos_token_id, merged.generation_config.eos_token_id) == (257, [257, 0])


def test_an_exported_template_defaults_to_the_runs_settings(tmp_path):
    save_tiny_model(model := tmp_path / "model", "llama")
    (model / "chat_template.jinja").write_text("\n{{ persona }}" + source("qwen3"))
    persona = {"name": 'Zoë "{{ 🙂 }}"\n', "pets": [None, 1.5, True]}
    train(
        model, tmp_path / "run", reasoning_effort="none", chat_template_kwargs={"persona": persona}
    )
    own = transformers.AutoTokenizer.from_pretrained(model)

    def prompt(tokenizer, **variables):
        settings = {"add_generation_prompt": True, "tokenize": False}
        return tokenizer.apply_chat_template(say("Hi"), **settings, **variables)

    for adapter in (True, False):
        asyncio.run(export_run(tmp_path / "run", out := tmp_path / f"{adapter}", adapter=adapter))
        exported = transformers.AutoTokenizer.from_pretrained(out)
        assert prompt(exported) == prompt(own, persona=persona, enable_thinking=False)
        assert prompt(exported, enable_thinking=True) == prompt(own, persona=persona)


LINEAR = {"rope_type": "linear", "factor": 2.0}
BY_LAYER = {
    "full_attention": LINEAR | {"rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}


@pytest.mark.parametrize(
    ("architecture", "rope", "older"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 5e5}, {"rope_theta": 5e5}),
        ("qwen3", LINEAR | {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_scaling": LINEAR}),
        (
            "gemma3_text",
            BY_LAYER,
            {"rope_theta": 5e5, "rope_scaling": LINEAR, "rope_local_base_freq": 300.0},
        ),
        ("mellum", BY_LAYER, {}),  # whose config would take the older fields for all its layers
    ],
)
async def test_a_merged_export_has_its_rope_for_transformers_4_and_5(
    tmp_path, architecture, rope, older
):
    layers = {"layer_types": list(BY_LAYER), "sliding_window": 4} if rope is BY_LAYER else {}
    small = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    sizes = {"head_dim": 8, **layers} | (small if architecture == "mellum" else {})
    model = save_tiny_model(tmp_path / "model", architecture, rope_parameters=rope, **sizes)
    await export(model, out := tmp_path / "out")
    written = json.loads((out / "config.json").read_text())
    assert {k: v for k, v in written.items() if "rope" in k} == older | {"rope_parameters": rope}
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters == rope


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the newest commit of a repository, in the cache of a hub that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def commit(name, folder, digit):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / (digit * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(digit * 40)

    return commit


@pytest.mark.parametrize("start", ["model", "local adapter", "hub adapter"])
def test_a_run_keeps_the_revision_that_it_began_with(tiny, tmp_path, publish, start):
    publish(BASE, tiny, "a")
    model, run, unbroken = BASE, tmp_path / "run", tmp_path / "unbroken"
    if start != "model":
        save_adapter(model := tmp_path / "adapter", tiny)
        edit(model / "adapter_config.json", base_model_name_or_path=BASE)
    if start == "hub adapter":
        publish(model := ADAPTER, tmp_path / "adapter", "c")
    train(model, unbroken, steps=2)
    asyncio.run(export_run(unbroken, tmp_path / "wanted"))
    train(model, run)

    save_tiny_model(later := tmp_path / "later", "llama", initializer_range=0.5)
    (later / "chat_template.jinja").write_text(source("qwen2_5"))
    publish(BASE, later, "b")
    publish(ADAPTER, later, "d")
    train(model, run, steps=2)
    asyncio.run(export_run(run, tmp_path / "out"))
    for name in ("model.safetensors", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "wanted" / name).read_bytes()
    asyncio.run(export_run(run, tmp_path / "alone", adapter=True))
    config = json.loads((tmp_path / "alone/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (BASE, "a" * 40)
    calls = []
    for each in (run, tmp_path / "wanted"):
        scored = tmp_path / f"eval-{each.name}"
        agl.Trainer(model=str(each), run=scored, adapters=[]).evaluate(says_hi, [{}])
        calls += Stored(scored).triplets
    assert calls[0].prompt_ids == calls[1].prompt_ids
    torch.testing.assert_close(calls[0].logprobs, calls[1].logprobs, atol=0.05, rtol=0)


def test_a_loader_that_takes_no_revision_gets_a_folder_once_the_hub_moves_on(tiny, publish):
    publish(BASE, tiny, "a")
    assert (chat := Chat(BASE)).pinned_base() == BASE
    publish(BASE, tiny, "b")
    assert Chat(BASE, pins=chat.pins).pinned_base().endswith("a" * 40)


def test_a_run_with_no_pin_resumes_and_a_lost_revision_is_named(tiny, tmp_path, publish):
    publish(BASE, tiny, "a")
    train(BASE, run := tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    assert record.pop("pins") == {BASE: "a" * 40}
    (run / "run.json").write_text(json.dumps(record))
    edit(run / "checkpoints/step-000001/adapter_config.json", revision=None)
    train(BASE, run, steps=2)
    shutil.rmtree(tmp_path / "hub")
    publish(BASE, tiny, "b")
    with pytest.raises(agl.UsageError, match=f"cannot be read at {'a' * 40}"):
        train(BASE, run, steps=3)
