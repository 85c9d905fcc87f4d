"""Finds, loads and saves a Hugging Face model, with or without a LoRA adapter."""

import json
import logging
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from agl import UsageError
from agl_engine_torch._options import TorchOptions

logger = logging.getLogger("agl")

_ADAPTER_CONFIG = "adapter_config.json"


class Source:
    """Where a model's parts are. Building one reads its config and tokenizer, and no weights."""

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

    def end_ids(self) -> set[int]:
        try:
            declared: Any = transformers.GenerationConfig.from_pretrained(self.base).eos_token_id
        except OSError:
            declared = None
        ids = declared if isinstance(declared, list) else [declared]
        return {id for id in (*ids, self.tokenizer.eos_token_id) if id is not None}

    def merged(self, dtype: torch.dtype) -> Any:
        model = self._base_model(dtype)
        if self.adapter:
            with_adapter: Any = peft.PeftModel.from_pretrained(model, self.adapter)
            return with_adapter.merge_and_unload()
        return model

    def load(self, options: TorchOptions, dtype: torch.dtype, *, training: bool) -> Any:
        if not training:
            if self.adapter and dtype != torch.float32:  # merging would round much of it away
                return peft.PeftModel.from_pretrained(self._base_model(dtype), self.adapter)
            return self.merged(dtype).requires_grad_(False)
        if not options.lora:
            # Small updates vanish in bfloat16, so what is trained stays float32.
            return self.merged(torch.float32).requires_grad_(True)
        model = self._base_model(dtype)
        if self.adapter:
            logger.info("Training the model's own LoRA adapter further, at its own rank.")
            return peft.PeftModel.from_pretrained(model, self.adapter, is_trainable=True)
        config = peft.LoraConfig(
            r=options.lora_rank,
            lora_alpha=options.lora_alpha,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"LoRA does not fit {self.base}: set lora=false ({error})") from None

    def _base_model(self, dtype: torch.dtype) -> Any:
        try:
            loader: Any = transformers.AutoModelForCausalLM
            model, report = loader.from_pretrained(self.base, dtype=dtype, output_loading_info=True)
        except OSError as error:
            raise UsageError(f"the weights of {self.base} cannot be read: {error}") from None
        if missing := sorted(report["missing_keys"]):  # transformers fills them at random
            raise UsageError(f"{self.base} lacks {len(missing)} weights, such as {missing[0]}")
        return model

    def save(self, model: Any, folder: Path) -> None:
        if isinstance(model, peft.PeftModel):
            model.save_pretrained(str(folder), save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
        else:
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)


def restore(model: Any, folder: Path) -> None:
    """Put the weights that `Source.save` wrote back into the same model."""
    if isinstance(model, peft.PeftModel):
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), device="cpu"))
    else:
        model.load_state_dict(Source(str(folder)).merged(torch.float32).state_dict())
