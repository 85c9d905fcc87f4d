"""Reads a model's config and tokenizer, and no weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from agl import UsageError
from agl_renderer._location import ADAPTER_CONFIG, Location
from agl_renderer._tokenizer import TOKENIZER_FILES, load_tokenizer, with_overrides

GENERATION_CONFIG = "generation_config.json"
_OVERRIDES = (*TOKENIZER_FILES, GENERATION_CONFIG)


class ModelFiles:
    def __init__(self, model: str, pins: Mapping[str, str], base: str | None) -> None:
        transformers.utils.logging.disable_progress_bar()
        self._given_pins = pins
        self.pins: dict[str, str] = {}
        """The commit of each hub repository that is read."""
        own = self._locate(model, None)
        adapter = self._read(own, ADAPTER_CONFIG)
        self.adapter = _with_weights(own) if adapter else None
        """The adapter's folder, if the model is one."""
        if adapter and not (base := base or adapter.get("base_model_name_or_path")):
            raise UsageError(f"{model}: its {ADAPTER_CONFIG} has no base_model_name_or_path")
        found = self._locate(base, adapter.get("revision")) if base else own
        self.base, self.revision = found.name, found.revision
        self.locations = list(dict.fromkeys((own, found)))
        """An adapter's files come before its base model's."""
        try:
            self.config = transformers.AutoConfig.from_pretrained(
                self.base, revision=self.revision, trust_remote_code=False
            )
            of_base = load_tokenizer(found, self.config)
            self.tokenizer: Any = with_overrides(of_base, own, self.config) if base else of_base
        except (OSError, ValueError, KeyError) as error:
            raise _unreadable(model, None, error) from None
        if not _writes_text(self.config):
            raise UsageError(f"model {model!r} is not a causal language model")
        self.has_own_files = bool(base) and any(map(own.find, _OVERRIDES))
        """Whether it overrides its base model's tokenizer, template or generation config."""
        self.new_ids: set[int] = set()
        """The ids of tokens that the base model's tokenizer lacks, or gives another id."""
        if self.tokenizer is not of_base:
            added = self.tokenizer.get_vocab().items() - of_base.get_vocab().items()
            self.new_ids = {id for _, id in added}
        configs = [self._read(each, GENERATION_CONFIG) for each in self.locations]
        self.generation_config = next(filter(None, configs), {})
        text_config = self.config.get_text_config()
        declared = [each.get("eos_token_id") for each in configs if each]
        declared = declared or [getattr(text_config, "eos_token_id", None)]
        lists = (each if isinstance(each, list) else [each] for each in declared)
        ids = {self.tokenizer.eos_token_id, *(id for each in lists for id in each)}
        self.end_ids: set[int] = {id for id in ids if id is not None}

    def pinned_base(self) -> str:
        """For a loader that takes no revision: its name, or a folder once the hub has moved on."""
        base = self.locations[-1]
        return base.name if Location.of(base.name, None) == base else base.download()

    def _locate(self, model: str, revision: str | None) -> Location:
        revision = self._given_pins.get(model, revision)
        try:
            found = Location.of(model, revision)
        except (OSError, ValueError) as error:
            raise _unreadable(model, revision, error) from None
        if found.revision:
            self.pins[model] = found.revision
        return found

    @staticmethod
    def _read(location: Location, file: str) -> dict[str, Any]:
        try:
            return json.loads(Path(path).read_bytes()) if (path := location.find(file)) else {}
        except ValueError as error:
            raise UsageError(f"{location.name}: its {file} is damaged ({error})") from None


def _with_weights(adapter: Location) -> str:
    if not adapter.find("adapter_model.safetensors"):
        adapter.find("adapter_model.bin")
    return str(Path(str(adapter.find(ADAPTER_CONFIG))).parent)


def _unreadable(model: str, revision: str | None, error: Exception) -> UsageError:
    cause = str(error).strip().partition("\n")[0][:200]
    if revision:
        return UsageError(
            f"model {model!r} cannot be read at {revision}, the revision that was trained on "
            f"({cause})"
        )
    return UsageError(
        f"model {model!r} cannot be read: give a Hugging Face name, a model folder or a "
        f"run folder ({cause})"
    )


def _writes_text(config: Any) -> bool:
    """True for a causal language model, or a multimodal model that contains one."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return type(config) in causal or (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not config.is_encoder_decoder
        and (type(config.get_text_config()) in causal or hasattr(config, "image_token_id"))
    )
