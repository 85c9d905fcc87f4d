"""Loads a model's tokenizer and chat template, with any files that an adapter overrides."""

import importlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from agl import UsageError
from agl_renderer._location import Location

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", *_SETTINGS, *_TEMPLATES)


def load_tokenizer(model: Location, config: Any) -> Any:
    if tekken := model.find("tekken.json"):
        tokenizer = _mistral_tokenizer(model, tekken)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model.name, revision=model.revision, config=config
        )
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(model)
    return tokenizer


def with_overrides(base: Any, folder: Location, config: Any) -> Any:
    """The folder may hold a whole tokenizer, or only its settings or its template."""
    if any(map(folder.find, _VOCABULARIES)):
        tokenizer = load_tokenizer(folder, config)
    elif files := list(filter(None, map(folder.find, (*_SETTINGS, *_TEMPLATES)))):
        with tempfile.TemporaryDirectory() as both:
            base.save_pretrained(both)
            Path(both, "chat_template.jinja").unlink(missing_ok=True)  # or it would win
            for file in files:
                shutil.copy(file, both)
            tokenizer = load_tokenizer(Location(both), config)
    else:
        return base
    tokenizer.chat_template = tokenizer.chat_template or base.chat_template
    return tokenizer


def _processors_template(model: Location) -> str | None:
    """A multimodal model may keep its template with its processor's files."""
    path = model.find("chat_template.json")
    return path and json.loads(Path(path).read_text(encoding="utf-8"))["chat_template"]


def _mistral_tokenizer(model: Location, tekken: str) -> Any:
    """Beside `mistral_common`, AutoTokenizer would give a wrapper that has no chat template."""
    if model.find("tokenizer.json"):
        return transformers.TokenizersBackend.from_pretrained(
            model.name, revision=model.revision or "main", fix_mistral_regex=True
        )
    try:
        mistral = importlib.import_module("transformers.integrations.mistral")
        tokenizer = mistral.convert_tekken_tokenizer(tekken)
    except ImportError:
        tokenizer = None
    if tokenizer is None or not tokenizer.chat_template:
        raise UsageError(
            f"{model.name} has only tekken.json, with no chat template: to have one made from it, "
            "`pip install --upgrade mistral-common transformers`"
        )
    return tokenizer
