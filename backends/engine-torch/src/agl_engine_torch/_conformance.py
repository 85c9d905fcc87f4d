"""The engine's kit for agl-conformance: a small random Llama whose tokens are bytes."""

from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from agl_engine_torch._conformance_vision import add_encoder

title = "torch"
library = "transformers"
settings = {"precision": "float32", "learning_rate": 3e-3}

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def model(folder: Path, architecture: str = "llama", **config: object) -> str:
    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE
    )
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    shape = transformers.AutoConfig.for_model(architecture, **sizes | config)
    transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def vision_model(folder: Path) -> str:
    model(folder)
    return add_encoder(folder)
