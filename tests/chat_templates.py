"""Real chat templates, read from installed packages and the hub, on a tokenizer of bytes."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tokenizers.pre_tokenizers import ByteLevel

GRANITE = "ibm-granite/granite-4.0-350m"
FAMILIES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gemma4_v5", "mistral-v3"]
FAMILIES += ["mistral-v11", "mistral_medium_3_5", "gptoss", "deepseek_r1_distill", "glm4_7"]
"""One for each way of writing turns, calls and thoughts."""
_MARKS = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|</?s>"  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|start_of_turn|end_of_turn)>"
)
_ENDS = ("<|im_end|>", "<|eot_id|>", "<turn|>", "<|return|>", "<end_of_turn>", "<|end_of_text|>")


@functools.cache
def source(name):
    if name == "granite":
        return Path(hf_hub_download(GRANITE, "chat_template.jinja")).read_text()
    if version := re.fullmatch(r"mistral-(v\d+)", name):
        from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
        from mistral_common.tokens.tokenizers.base import TokenizerVersion

        kind = TokenizerVersion(version[1])
        return generate_chat_template(
            False, kind, False, False, False, None, False, True, *[None] * 3
        )
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer_for(name):
    """Each of the template's marks is one token, as in the family's own tokenizer."""
    template = source(name)
    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    marks = {*_MARKS.findall(template), "<s>", "</s>", "<|constrain|>", "<|python_tag|>"}
    backend.add_special_tokens(sorted(marks))
    end = next((each for each in _ENDS if each in template), None)
    end = end or next((mark for mark in marks if "sentence" in mark), "</s>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=end, chat_template=template
    )
