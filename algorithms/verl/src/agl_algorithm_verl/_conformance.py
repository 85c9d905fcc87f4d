"""The algorithm's kit for agl-conformance: a tiny Llama that mostly says a, b, c or d."""

from pathlib import Path

import tokenizers
import transformers

title = "verl"
library = "verl"
settings = {"max_tokens": 1, "learning_rate": 0.05, "max_prompt_tokens": 64, "save_every": 1}


def model(folder: Path) -> str:
    vocabulary = {piece: index for index, piece in enumerate("abcd.")}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.content }} . {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=".", chat_template=template
    ).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=5, num_hidden_layers=1, eos_token_id=4, bos_token_id=None, **sizes
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
