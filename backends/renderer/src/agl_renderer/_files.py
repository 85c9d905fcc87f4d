"""Reads a model's config and tokenizer, and no weights."""

import importlib
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from agl import UsageError

_ADAPTER_CONFIG = "adapter_config.json"


class ModelFiles:
    def __init__(self, model: str) -> None:
        transformers.utils.logging.disable_progress_bar()
        self.adapter = model if (Path(model) / _ADAPTER_CONFIG).is_file() else None
        try:
            if self.adapter:
                config = json.loads((Path(model) / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
                model = config["base_model_name_or_path"]
            self.base = str(Path(model).resolve()) if Path(model).exists() else model
            self.config = transformers.AutoConfig.from_pretrained(
                self.base, trust_remote_code=False
            )
            self.tokenizer: Any = _tokenizer(self.base)
        except (OSError, ValueError, KeyError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise UsageError(
                f"model {model!r} cannot be read: give a Hugging Face name, a model folder or a "
                f"run folder ({cause})"
            ) from None
        if not _writes_text(self.config):
            raise UsageError(f"model {model!r} is not a causal language model")
        self.end_ids = self._end_ids()

    def _end_ids(self) -> set[int]:
        try:
            declared: Any = transformers.GenerationConfig.from_pretrained(self.base).eos_token_id
        except OSError:
            declared = None
        ids = declared if isinstance(declared, list) else [declared]
        return {id for id in (*ids, self.tokenizer.eos_token_id) if id is not None}


def _writes_text(config: Any) -> bool:
    """By itself, or in the text half of a multimodal model."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return type(config) in causal or (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not config.is_encoder_decoder
        and (type(config.get_text_config()) in causal or hasattr(config, "image_token_id"))
    )


def _tokenizer(model: str) -> Any:
    if tekken := find_file(model, "tekken.json"):
        tokenizer = _mistral_tokenizer(model, tekken)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # A multimodal model may keep its template with its processor's files.
    if not tokenizer.chat_template and (path := find_file(model, "chat_template.json")):
        saved = json.loads(Path(path).read_text(encoding="utf-8"))
        tokenizer.chat_template = saved["chat_template"]
    return tokenizer


def _mistral_tokenizer(model: str, tekken: str) -> Any:
    """Beside `mistral_common`, AutoTokenizer would give a wrapper that has no chat template."""
    if find_file(model, "tokenizer.json"):
        return transformers.TokenizersBackend.from_pretrained(model, fix_mistral_regex=True)
    try:
        mistral = importlib.import_module("transformers.integrations.mistral")
        tokenizer = mistral.convert_tekken_tokenizer(tekken)
    except ImportError:
        tokenizer = None
    if tokenizer is None or not tokenizer.chat_template:
        raise UsageError(
            f"{model} has only tekken.json, with no chat template: to have one made from it, "
            "`pip install --upgrade mistral-common transformers`"
        )
    return tokenizer


def find_file(model: str, name: str) -> str | None:
    try:
        return cached_file(model, name)
    except OSError:
        return None
