"""Helpers for tests that drive the torch engine directly."""

import contextlib
import json
import shutil
import sys
from types import SimpleNamespace

import peft
import torch
import transformers
from harness import save_tiny_model

from agl.plugin import EngineSpec, Triplet
from agl_engine_torch import LearnerOptions, TorchLearner
from agl_engine_torch._conformance_vision import ENCODER, add_encoder, add_tokens, save_weights
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._layers.matmul import CAN_PACK
from agl_engine_torch._options import TorchOptions

LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
LINEAR_ATTENTION |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR_ATTENTION |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}
CAN_COMPILE = CAN_PACK and sys.platform == "linux" and bool(shutil.which("c++"))
# Sizes that the compiled CPU kernels take.
WIDE = {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.1, "dtype": "bfloat16"}
VISION = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "mistral3": ("ministral3", {"head_dim": 8}, VISION | {"model_type": "pixtral", "head_dim": 8}),
    "gemma3": ("gemma3_text", {"head_dim": 8, "sliding_window": 6}, VISION),
    "qwen3_5": ("qwen3_5_text", LINEAR_ATTENTION, {"depth": 1, "hidden_size": 16, "num_heads": 2}),
}


def save_multimodal(folder, architecture):
    text, sizes, vision = MULTIMODAL[architecture]
    save_tiny_model(folder, text, **sizes)
    text_config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    config = transformers.AutoConfig.for_model(
        architecture, text_config=text_config, vision_config=dict(vision)
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def save_seeing(folder, architecture):
    """A vision-language model with its processor's files."""
    if architecture == "idefics3":
        save_tiny_model(folder, "llama")
        return add_encoder(folder)
    if architecture == "gemma3":
        layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
        save_tiny_model(folder, "gemma3_text", head_dim=8, **layers)
        marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
        tokenizer, text = add_tokens(folder, "<boi>", **marks)
        config = {"vision_config": dict(ENCODER), "mm_tokens_per_image": 16}
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 16}))
    else:
        save_tiny_model(folder, "qwen3", head_dim=8)
        marks = {
            "image_token": "<|image_pad|>",
            "start": "<|vision_start|>",
            "end": "<|vision_end|>",
        }
        tokenizer, text = add_tokens(folder, "<|vision_start|><|image_pad|><|vision_end|>", **marks)
        text = {k: v for k, v in text.items() if k not in ("model_type", "architectures")}
        text["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        text |= LINEAR_ATTENTION if architecture == "qwen3_5" else {}
        text["rope_parameters"] |= (
            {"partial_rotary_factor": 1.0} if architecture == "qwen3_5" else {}
        )
        sizes = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        sizes |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
        sizes |= {"deepstack_visual_indexes": [0], "window_size": 16, "fullatt_block_indexes": [1]}
        config = {"vision_config": sizes}
        area = {"shortest_edge": 64, "longest_edge": 1024}
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=area)
    config |= {"text_config": text, "image_token_id": tokenizer.image_token_id}
    save_weights(folder, architecture, **config)
    pixels.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, base, config=None, *, tokens=(), embeddings="auto", **lora):
    """As another trainer leaves one, with these tokens added. Returns the PeftModel."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(tokens))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if embeddings is True:
        model.get_input_embeddings().weight.data[5:9] += 0.3
    config = config or peft.LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM"} | lora)
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    return model


@contextlib.asynccontextmanager
async def started(model, **options):
    settings = TorchOptions(**{"precision": "float32", "learning_rate": 1e-2} | options)
    engine = TorchEngine(EngineSpec(model, training=True), settings)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.close()


def as_loss(term):
    """A `Loss` for the torch learner, from a function of (index, logprobs, entropies)."""
    return SimpleNamespace(term=term)


async def update(engine, triplets, term, **settings):
    """One step, as the training loop takes it."""
    metrics = await engine.learner.step(triplets, as_loss(term), **settings)
    await engine.sampler.load(engine.learner)
    return metrics


async def export(model, out, *, adapter=False):
    await TorchLearner(EngineSpec(str(model)), LearnerOptions()).export(out, None, adapter=adapter)
    return out


def runner_of(engine):
    return engine._model.runner


def scheduler_of(engine):
    return engine.sampler._scheduler


def decoder_of(engine):
    return scheduler_of(engine).decoders[""]


def optimizer_of(engine):
    return engine.learner._optimizer


def to_triplets(completion, temperature):
    return [
        Triplet(
            completion.prompt_ids,
            choice.token_ids,
            logprobs=choice.logprobs,
            temperature=temperature,
            schema=completion.schema,
        )
        for choice in completion.choices
    ]
