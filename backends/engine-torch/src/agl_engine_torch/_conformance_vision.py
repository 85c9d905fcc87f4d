"""A small random vision-language model, for the rules on images."""

from pathlib import Path
from typing import Any

import torch
import transformers

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
ENCODER = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 4}
ENCODER |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def add_tokens(folder: Path, written: str, **tokens: str) -> tuple[Any, dict[str, Any]]:
    """Adds `tokens` to a text model's tokenizer, with a template that writes `written` for images.

    Returns the tokenizer, and the model's config with the larger vocabulary.
    """
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", written)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    return tokenizer, config | {"vocab_size": len(tokenizer)}


def save_weights(folder: Path, architecture: str, **config: Any) -> None:
    torch.manual_seed(0)
    shape = transformers.AutoConfig.for_model(architecture, **config)
    model = transformers.AutoModelForImageTextToText.from_config(shape)
    for name, weight in model.named_parameters():  # some start too small for an image to matter
        if weight.ndim > 1 and "norm" not in name:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)


def add_encoder(folder: Path) -> str:
    """Turns the Llama in this folder into an Idefics3, which is SmolVLM's architecture."""
    marks = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    tokenizer, text = add_tokens(folder, "<image>", **marks, end_token="<end_of_utterance>")
    ids = {"image_token_id": tokenizer.image_token_id, "pad_token_id": None}
    save_weights(folder, "idefics3", text_config=text, vision_config=dict(ENCODER), **ids)
    sizes: Any = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    pixels = transformers.Idefics3ImageProcessorPil(**sizes)
    template = tokenizer.chat_template
    transformers.Idefics3Processor(pixels, tokenizer, 4, template).save_pretrained(folder)
    return str(folder)
