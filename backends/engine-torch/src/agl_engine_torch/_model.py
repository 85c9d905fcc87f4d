"""Loads and saves a Hugging Face model, with no LoRA adapter, one, or one for each policy."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

from agl import UsageError
from agl_engine_torch import _quantization
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._policies import Policies
from agl_renderer import Chat, Vision

logger = logging.getLogger("agl")

# Formats that models are published in, whose kernels have no backward pass.
_UNPACKED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
# Transformers loads these without their vision encoder, and their adapters' names follow that.
_LOADED_AS_TEXT = ("qwen3_5", "qwen3_5_moe")


class Source:
    """Where a model's parts are. Building one reads no weights."""

    def __init__(self, model: str, options: TorchOptions) -> None:
        self._options = options
        saved = Policies.saved_in(Path(model))
        self.saved = {name: str(Path(model, name)) for name in saved.adapters.values()}
        """The folder of each adapter that the model has already."""
        self.chat = Chat(next(iter(self.saved.values()), model), options.context_length)
        self.vision = self.chat.renderer.vision = _vision(self.chat, options)
        self.policies = Policies(options.policies or saved.patterns)
        if self.saved and not self.chat.adapter:
            raise UsageError(f"{model} holds a model for each policy: name one of its folders")
        if self.chat.adapter and self.policies != saved:
            raise UsageError(
                f"{model} was trained with other policies: leave that setting out, or start "
                "from the folder that `agl export` makes of it"
            )
        if self.chat.adapter and not self.saved:
            self.saved = {"default": self.chat.adapter}
        trained_with = self.chat.adapter and _quantization.saved_in(Path(self.chat.adapter))
        self.quantize = options.quantize or trained_with
        if self.quantize:
            _quantization.check_installed()
        if options.quantize and not options.lora:
            raise UsageError("quantize=4bit freezes the model's weights: leave lora=true")

    def merged(self, dtype: torch.dtype, adapter: str | None) -> Any:
        model = self._base_model(dtype, torch.device("cpu"))
        if self.quantize:  # the adapter was fitted to the rounded weights
            model = model.dequantize(dtype)
        if adapter:
            with_adapter: Any = peft.PeftModel.from_pretrained(model, adapter)
            return with_adapter.merge_and_unload()
        return model

    def load(self, dtype: torch.dtype, device: torch.device, *, training: bool) -> Any:
        options, adapter = self._options, self.chat.adapter
        if training and not options.lora:
            if self.policies.patterns:
                raise UsageError("each of the policies is a LoRA adapter: leave lora=true")
            # Small updates vanish in bfloat16, so what is trained stays float32.
            return self.merged(torch.float32, adapter).requires_grad_(True)
        if not (training or self.policies.patterns):
            if not adapter:
                return self._base_model(dtype, device).requires_grad_(False)
            # Merging in bfloat16 would round much of an adapter away.
            if dtype == torch.float32 and not self.quantize:
                return self.merged(dtype, adapter).requires_grad_(False)
        if self.saved and training:
            logger.info("Training the model's own LoRA weights further, at their own rank.")
        model = (self._with_saved if self.saved else self._with_new)(
            self._base_model(dtype, device)
        )
        for name, weight in model.named_parameters():
            weight.requires_grad_(training and "lora_" in name)
        return model

    def whole(self, model: Any) -> Any:
        """With its vision encoder. If that was left out, it is loaded and joined to this model."""
        if not (self.vision and self.chat.config.model_type in _LOADED_AS_TEXT):
            return model
        whole = pretrained(transformers.AutoModelForImageTextToText, self.chat.base, model.dtype)
        whole.model.language_model, whole.lm_head = model.model, model.lm_head
        whole.model.visual.requires_grad_(False).to(model.device)
        return whole

    def save(self, model: Any, folder: Path) -> None:
        if isinstance(model, peft.PeftModel):
            model.save_pretrained(str(folder), save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
            self.policies.save(folder)
            for name in model.peft_config if self.quantize else ():
                _quantization.save(self.quantize or "", _folder_of(name, folder))
            for name in model.peft_config:
                if self.vision:
                    self.vision.save_settings(_folder_of(name, folder))
        else:
            self.whole(model).save_pretrained(folder)
            if self.vision:
                self.vision.save_processor(folder)
            self.chat.tokenizer.save_pretrained(folder)

    def export(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        """Merged in float32: rounding to bfloat16 first would erase much of a small adapter."""
        if adapter and not self.saved:
            raise UsageError(
                "all weights were trained, so there is no adapter: leave --adapter out"
            )
        kind = getattr(torch, dtype or "float32")
        for name, saved in (self.saved or {"default": None}).items():
            out = _folder_of(name, folder)
            if adapter and saved:
                self.chat.tokenizer.save_pretrained(out)
                shutil.copy(Path(saved, "adapter_config.json"), out)
                if self.vision:
                    self.vision.save_processor(out)
                    self.vision.save_settings(out)
                if self.quantize:
                    _quantization.save(self.quantize, out)
                weights = {
                    k: v.to(kind) for k, v in peft.load_peft_weights(saved, device="cpu").items()
                }
                safetensors.torch.save_file(
                    weights, out / "adapter_model.safetensors", {"format": "pt"}
                )
            else:
                self.save(self.merged(torch.float32, saved).to(kind), out)
        self.policies.save(folder)

    def restore(self, model: Any, folder: Path) -> int:
        """Put the weights that `save` wrote back into the same model.

        Returns how many of them come before the model's own: release 0.1 gave adapters to a
        vision encoder too, which never trained.
        """
        if not isinstance(model, peft.PeftModel):
            saved = Source(str(folder), self._options)
            model.load_state_dict(saved.merged(torch.float32, None).state_dict())
            return 0
        body: Any = model.get_base_model().base_model
        parts = [name for name, _ in body.named_children()]
        before = parts[: parts.index("language_model")] if "language_model" in parts else []
        skipped = 0
        for name in model.peft_config:
            weights = peft.load_peft_weights(str(_folder_of(name, folder)), device="cpu")
            own = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
            if missing := own.keys() - weights.keys():  # PEFT would leave them as they are
                raise UsageError(f"{folder} is not this model's: it lacks {min(missing)}")
            others = weights.keys() - own.keys()
            skipped += sum(any(f".{part}." in key for part in before) for key in others)
            peft.set_peft_model_state_dict(model, {key: weights[key] for key in own}, name)
        return skipped

    def _with_saved(self, model: Any) -> Any:
        (first, folder), *others = self.saved.items()
        model = peft.PeftModel.from_pretrained(model, folder, first, is_trainable=True)
        for name, folder in others:
            model.load_adapter(folder, name, is_trainable=True)
        return model

    def _with_new(self, model: Any) -> Any:
        others_than_text = "|".join(rf"{re.escape(name)}(\..*)?" for name in towers(model)) or None

        def config() -> peft.LoraConfig:
            sizes: Any = {"r": self._options.lora_rank, "lora_alpha": self._options.lora_alpha}
            return peft.LoraConfig(
                **sizes,
                target_modules="all-linear",
                exclude_modules=others_than_text,
                task_type="CAUSAL_LM",
            )

        first, *others = self.policies.adapters.values() or ["default"]
        try:
            model = peft.get_peft_model(model, config(), first)
        except ValueError as error:
            problem = f"LoRA does not fit {self.chat.base}"
            raise UsageError(f"{problem}: set lora=false ({error})") from None
        for name in others:
            model.add_adapter(name, config())
            model.peft_config[name].base_model_name_or_path = self.chat.base
        return model

    def _base_model(self, dtype: torch.dtype, device: torch.device) -> Any:
        """A multimodal model keeps its published layout, so that what we save fits it."""
        config, settings = self.chat.config, {}
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForCausalLM
        else:
            loader = transformers.AutoModelForImageTextToText
        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if self.quantize and method:
            raise UsageError(f"{self.chat.base} is quantized already ({method}): unset quantize")
        if self.quantize:
            settings = _quantization.loading_settings(dtype, device)
        elif method in _UNPACKED:
            settings["quantization_config"] = getattr(transformers, _UNPACKED[method])(
                dequantize=True
            )
        model = pretrained(loader, self.chat.base, dtype, **settings)
        if getattr(model, "is_loaded_in_4bit", False):
            _quantization.prepare(model)
        return model


def _vision(chat: Chat, options: TorchOptions) -> Vision | None:
    kind = type(chat.config)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None)
    if Vision.fits(chat) and whole:
        loaded = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole)
        if loaded is whole or kind.model_type in _LOADED_AS_TEXT:
            return Vision(chat, options.image_processor)
        chat.renderer.why_blind = f"the torch engine loads only the text half of {kind.model_type}"
    return None


def towers(model: Any) -> list[str]:
    """The names of the parts that text never passes through, such as a vision encoder."""
    body = model.base_model
    text = getattr(body, "language_model", None) or getattr(body, "text_model", None)
    if text is None:
        return []
    prefix = "" if body is model else f"{model.base_model_prefix}."
    kept = (text, model.get_output_embeddings())
    return [prefix + name for name, part in body.named_children() if part not in kept]


def _folder_of(adapter: str, folder: Path) -> Path:
    return folder if adapter == "default" else folder / adapter


def pretrained(loader: Any, name: str, dtype: torch.dtype, **settings: Any) -> Any:
    try:
        model, report = loader.from_pretrained(
            name, dtype=dtype, output_loading_info=True, **settings
        )
    except OSError as error:
        raise UsageError(f"the weights of {name} cannot be read: {error}") from None
    if missing := sorted(report["missing_keys"]):  # transformers fills them at random
        raise UsageError(f"{name} lacks {len(missing)} weights, such as {missing[0]}")
    return model
