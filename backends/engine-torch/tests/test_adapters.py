"""Adapters as other trainers leave them."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from harness import save_tiny_model, say
from torch_harness import (
    export,
    optimizer_of,
    runner_of,
    save_adapter,
    save_multimodal,
    started,
    update,
)

from agl import UsageError
from agl.plugin import ChatRequest, Triplet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

NEW, BOTH = {"tokens": ["<a>", "<b>"]}, ["embed_tokens", "lm_head"]
KINDS = {
    "saved embeddings": {"embeddings": True},
    "more tokens, modules_to_save": NEW | {"modules_to_save": [*BOTH, "norm"]},
    "more tokens, trainable": NEW | {"trainable_token_indices": [258, 259], "embeddings": False},
    "LoRA on tied embeddings": NEW | {"target_modules": ["q_proj", *BOTH]},
    "biases and patterns": {"bias": "all", "use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "DoRA": {"use_dora": True},
    "IA3": {"config": peft.IA3Config()},
    "norms": {"config": peft.LNTuningConfig(target_modules=["input_layernorm"])},
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<a>{% endfor %}assistant:"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_tiny_model(folder, "llama", tie_word_embeddings=True, attention_bias=True)


def scores(model, call):
    logits = model(input_ids=torch.tensor([call.prompt_ids + call.response_ids])).logits
    chosen = logits[0, len(call.prompt_ids) - 1 : -1].log_softmax(-1)[:, call.response_ids]
    return chosen.diagonal()


def loss(index, logprobs, entropies):
    return logprobs.sum()


@pytest.mark.parametrize("kind", KINDS)
async def test_all_of_an_adapter_is_loaded_trained_resumed_and_exported(base, tmp_path, kind):
    theirs = save_adapter(folder := tmp_path / "adapter", base, **KINDS[kind])
    size = theirs.config.vocab_size
    call = Triplet([5, 6, size - 1], [7, size - 2, 8])
    (wanted := scores(theirs, call)).sum().backward()
    gradients = [each.grad.flatten() for each in theirs.parameters() if each.grad is not None]
    async with started(str(folder)) as first, started(str(folder)) as second:
        assert (await first.learner.logprobs([call]))[0] == pytest.approx(wanted.tolist(), abs=1e-4)
        norm = (await update(first, [call], loss))["grad_norm"]
        assert norm == pytest.approx(torch.cat(gradients).norm().item(), rel=1e-3)
        trained = pytest.approx((await first.learner.logprobs([call]))[0], abs=1e-4)
        await first.learner.save(saved := tmp_path / "saved")
        await second.learner.load(saved)
        await update(first, [call], loss)
        await update(second, [call], loss)
        assert await first.learner.logprobs([call]) == await second.learner.logprobs([call])
    loader = transformers.AutoModelForCausalLM.from_pretrained
    merged = loader(await export(saved, tmp_path / "merged", adapter=False))
    assert scores(merged, call).tolist() == trained
    (plain := loader(base)).resize_token_embeddings(size, mean_resizing=False)
    alone = await export(saved, tmp_path / "alone", adapter=True)
    assert scores(peft.PeftModel.from_pretrained(plain, alone), call).tolist() == trained


async def test_moments_from_when_only_lora_was_trained_go_to_their_own_weights(base, tmp_path):
    save_adapter(folder := tmp_path / "adapter", base, modules_to_save=["embed_tokens"])
    async with started(str(folder)) as old, started(str(folder)) as new:
        named = [each for each in runner_of(old).model.named_parameters() if "lora_" in each[0]]
        optimizer_of(old).weights = [weight for _, weight in named]
        await update(old, [Triplet([5, 6], [7, 8])], loss)
        await old.learner.save(tmp_path / "saved")
        await new.learner.load(tmp_path / "saved")
        for name, weight in named:
            own = optimizer_of(new)._adamw.state[runner_of(new).model.get_parameter(name)]
            assert torch.equal(own["exp_avg"], optimizer_of(old)._adamw.state[weight]["exp_avg"])


@pytest.mark.parametrize("files", ["tokenizer", "template", "settings"])
async def test_an_adapters_own_template_and_tokens_last_through_training(base, tmp_path, files):
    tokens = NEW if files == "tokenizer" else {}
    save_adapter(folder := tmp_path / "adapter", base, **tokens)
    if files == "settings":
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder if tokens else base)
    wanted = tokenizer.encode("user: Hi<a>assistant:")
    assert (258 in wanted) == bool(tokens)
    async with started(str(folder)) as engine:
        answer = await engine.complete(ChatRequest(say("Hi"), max_tokens=1))
        await engine.learner.save(saved := tmp_path / "saved")
    assert answer.prompt_ids == wanted
    for adapter in (True, False):
        out = await export(saved, tmp_path / f"{adapter}", adapter=adapter)
        exported = transformers.AutoTokenizer.from_pretrained(out)
        assert exported.apply_chat_template(say("Hi"))["input_ids"] == wanted
        ends = transformers.GenerationConfig.from_pretrained(out).eos_token_id
        assert ends == [258] * bool(tokens) + [257]


async def test_an_adapter_of_the_whole_qwen3_5_fits_its_text_half(tmp_path):
    base, call = save_multimodal(tmp_path / "model", "qwen3_5"), Triplet([5, 6], [7, 8])
    whole = transformers.AutoModelForImageTextToText.from_pretrained(base)
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    (theirs := peft.get_peft_model(whole, config)).save_pretrained(tmp_path / "adapter")
    async with started(str(tmp_path / "adapter")) as engine:
        (ours,) = await engine.learner.logprobs([call])
    assert ours == pytest.approx(scores(theirs, call).tolist(), abs=3e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (NEW | {"embeddings": False}, "the token '<a>'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        (
            {"config": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")},
            "PROMPT_TUNING",
        ),
    ],
)
async def test_what_cannot_be_run_is_refused_by_name(base, tmp_path, settings, named):
    save_adapter(tmp_path, base, **settings)
    with pytest.raises(UsageError, match=named):
        async with started(str(tmp_path)):
            pass


async def test_a_weight_that_peft_would_skip_or_leave_random_is_refused(base, tmp_path):
    save_adapter(tmp_path, base)
    weights = safetensors.torch.load_file(file := tmp_path / "adapter_model.safetensors")
    weights = {key: each.clone() for key, each in weights.items()}
    extra = weights | {"base_model.model.v_head.weight": torch.ones(1)}
    for changed, named in (
        (extra, "no place for .*v_head"),
        (dict([*weights.items()][1:]), "lacks"),
    ):
        safetensors.torch.save_file(changed, file)
        with pytest.raises(UsageError, match=named):
            async with started(str(tmp_path)):
                pass


async def test_an_adapter_that_merging_would_change_is_not_merged(base, tmp_path):
    save_adapter(tmp_path / "adapter", base, layer_replication=[[0, 2], [1, 2]])
    with pytest.raises(UsageError, match=r"cannot be merged.*--adapter"):
        await export(tmp_path / "adapter", tmp_path / "out", adapter=False)
