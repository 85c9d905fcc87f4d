"""Writes a model's tokenizer and generation config, for other programs and transformers 4 too."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from agl_renderer import _extra_fields, _template_patches
from agl_renderer._files import GENERATION_CONFIG

# AGL applies neither, and they would change even a greedy reply.
_PENALTIES = ("repetition_penalty", "no_repeat_ngram_size")


def save_tokenizer(tokenizer: Any, folder: Path, request_defaults: Mapping[str, Any]) -> None:
    variables = _extra_fields.template_variables(request_defaults)

    def with_defaults(template: str) -> str:
        used = {k: v for k, v in variables.items() if k.isidentifier() and k in template}
        return _template_patches.defaults(used) + template

    saved, own = copy.copy(tokenizer), tokenizer.chat_template
    saved.chat_template = (
        with_defaults(own) if isinstance(own, str) else {k: with_defaults(own[k]) for k in own}
    )
    saved.save_pretrained(folder)
    with _editing(folder / "tokenizer_config.json") as config:  # to names that both versions know
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")


def save_configs(generation: Mapping[str, Any], end_ids: list[int], folder: Path) -> None:
    """The first of `end_ids` ends a plain reply."""
    with _editing(folder / GENERATION_CONFIG) as config:
        config |= generation
        config["eos_token_id"] = end_ids
        # With the last, transformers would let config.json override this file.
        for key in (*_PENALTIES, "_from_model_config"):
            config.pop(key, None)
    if (folder / "config.json").is_file():
        with _editing(folder / "config.json") as config:
            for part in (config, config.get("text_config") or {}):
                if end_ids and "eos_token_id" in part:  # some configs take no list
                    is_list = isinstance(part["eos_token_id"], list)
                    part["eos_token_id"] = end_ids if is_list else end_ids[0]
        _add_older_rope_fields(folder)


def _add_older_rope_fields(folder: Path) -> None:
    """Transformers 4 ignores `rope_parameters`, and would take its own defaults."""

    def as_read() -> Any:
        config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        return getattr(config, "rope_parameters", None)

    path = folder / "config.json"
    text, wanted = path.read_bytes(), as_read()
    with _editing(path) as config:
        for part in (config, config.get("text_config") or {}):
            part |= _older_rope_fields(part)
    with contextlib.suppress(Exception):  # a config's checks raise many kinds
        if as_read() == wanted:
            return
    path.write_bytes(text)  # this newer architecture misreads the older fields, so undo them


def _older_rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    local = rope.get("sliding_attention")
    if "rope_theta" not in (rope := rope.get("full_attention") or rope):
        return {}
    fields = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in fields}
    if scaling.get("type") == "longrope" and "original_max_position_embeddings" in config:
        scaling = {key: scaling[key] for key in ("type", "short_factor", "long_factor")}  # Phi-3's
    if scaling not in ({}, {"rope_type": "default"}):
        fields["rope_scaling"] = scaling
    return fields | ({"rope_local_base_freq": local["rope_theta"]} if local else {})


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    fields = json.loads(path.read_bytes()) if path.is_file() else {}
    yield fields
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
