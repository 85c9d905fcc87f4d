"""Reads a model's config and tokenizer, and no weights."""

import json
from pathlib import Path
from typing import Any

import transformers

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
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.base)
        except (OSError, ValueError, KeyError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise UsageError(
                f"model {model!r} cannot be read: give a Hugging Face name, a model folder or a "
                f"run folder ({cause})"
            ) from None
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UsageError(f"model {model!r} is not a causal language model")
        self.end_ids = self._end_ids()

    def _end_ids(self) -> set[int]:
        try:
            declared: Any = transformers.GenerationConfig.from_pretrained(self.base).eos_token_id
        except OSError:
            declared = None
        ids = declared if isinstance(declared, list) else [declared]
        return {id for id in (*ids, self.tokenizer.eos_token_id) if id is not None}
