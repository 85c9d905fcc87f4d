"""Loads and saves a Hugging Face model, with no LoRA adapter, one, or one for each policy."""

import contextlib
import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from agl import UsageError
from agl.plugin import EngineSpec
from agl_engine_torch._model import quantization
from agl_engine_torch._model.adapter import SavedAdapter
from agl_engine_torch._model.policies import Policies
from agl_engine_torch._options import LearnerOptions
from agl_renderer import Chat, Vision

logger = logging.getLogger("agl")

# Published formats whose kernels have no backward pass. They are dequantized on loading.
_DEQUANTIZED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
# Transformers loads these without their vision encoder, which changes their adapters' key names.
_LOADED_AS_TEXT = ("qwen3_5", "qwen3_5_moe")


class ModelSource:
    """A model's base, adapters and tokenizer on disk. Building one reads no weights."""

    def __init__(self, spec: EngineSpec, options: LearnerOptions) -> None:
        self._options, self._request_defaults, model = options, spec.request_defaults, spec.model
        saved = Policies.saved_in(Path(model))
        folders = {name: str(Path(model, name)) for name in saved.adapters.values()}
        self.chat = Chat(next(iter(folders.values()), model), options.context_length, spec.pins)
        self.vision = self.chat.renderer.vision = _vision(self.chat, options)
        self.policies = Policies(options.policies or saved.patterns)
        if folders and not self.chat.adapter:
            raise UsageError(f"{model} holds a model for each policy: name one of its folders")
        if self.chat.adapter and self.policies != saved:
            raise UsageError(
                f"{model} was trained with other policies: leave that setting out, or start "
                "from the folder that `agl export` makes of it"
            )
        if self.chat.adapter and not folders:
            folders = {"default": self.chat.adapter}
        self.saved = {name: SavedAdapter(folder) for name, folder in folders.items()}
        """The adapters that the model comes with, by name."""
        trained_with = self.chat.adapter and quantization.saved_in(Path(self.chat.adapter))
        self.quantize = options.quantize or trained_with
        if self.quantize:
            quantization.check_installed()
        if options.quantize and not options.lora:
            raise UsageError("quantize=4bit freezes the model's weights: leave lora=true")

    def merged(self, dtype: torch.dtype, adapter: SavedAdapter | None) -> Any:
        model = self._base_model(dtype, torch.device("cpu"))
        if self.quantize:  # the adapter was fitted to the rounded weights
            model = model.dequantize(dtype)
        return adapter.merge(self._attach(adapter, model, "default")) if adapter else model

    def load(self, dtype: torch.dtype, device: torch.device, *, training: bool) -> Any:
        options, adapter = self._options, self.saved.get("default")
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
                with contextlib.suppress(UsageError):  # not every adapter can be merged
                    return self.merged(dtype, adapter).requires_grad_(False)
        if self.saved and training:
            logger.info("Training the model's own adapter further, with its own rank and settings.")
        model = self._base_model(dtype, device)
        for name, adapter in self.saved.items():
            model = self._attach(adapter, model, name)
        model = model if self.saved else self._with_new_adapters(model)
        for name, weight in model.named_parameters():
            # PEFT marks only the first policy's adapter as trainable.
            is_policy_lora = bool(self.policies.patterns) and "lora_" in name
            weight.requires_grad_(training and (weight.requires_grad or is_policy_lora))
        return model

    def with_vision_encoder(self, model: Any) -> Any:
        """If the model was loaded as text only, loads its vision encoder and joins the two."""
        if not (self.vision and self.chat.config.model_type in _LOADED_AS_TEXT):
            return model
        whole = self._pretrained(transformers.AutoModelForImageTextToText, model.dtype)
        whole.config.text_config.vocab_size = model.config.vocab_size  # an adapter may change it
        whole.model.language_model, whole.lm_head = model.model, model.lm_head
        whole.model.visual.requires_grad_(False).to(model.device)
        return whole

    def save(self, model: Any, folder: Path) -> None:
        if not isinstance(model, peft.PeftModel):
            return self._save_whole(model, folder, {})
        for config in model.peft_config.values():
            config.base_model_name_or_path, config.revision = self.chat.base, self.chat.revision
        model.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
        self.policies.save(folder)
        stands_alone = self.chat.has_own_files or (self.vision and self.vision.comes_with_adapter)
        for name in model.peft_config:
            if adapter := self.saved.get(name):
                adapter.add_frozen_weights(_folder_of(name, folder))
            self._save_settings(_folder_of(name, folder))
            if stands_alone:
                self._save_prompting(_folder_of(name, folder), {})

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
                saved.copy(out, kind, self.chat)
                self._save_settings(out)
                self._save_prompting(out, self._request_defaults)
            else:
                merged = self.merged(torch.float32, saved).to(kind)
                self._save_whole(merged, out, self._request_defaults)
        self.policies.save(folder)

    def restore(self, model: Any, folder: Path) -> int:
        """Put the weights that `save` wrote back into the same model.

        Returns by how much to shift the optimizer's indices. A checkpoint of release 0.1 may start
        with adapters on a vision encoder, which never trained and are skipped.
        """
        if not isinstance(model, peft.PeftModel):
            saved = ModelSource(EngineSpec(str(folder)), self._options)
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

    def _save_whole(self, model: Any, folder: Path, request_defaults: Mapping[str, Any]) -> None:
        self.with_vision_encoder(model).save_pretrained(folder)
        self._save_prompting(folder, request_defaults)

    def _save_prompting(self, folder: Path, request_defaults: Mapping[str, Any]) -> None:
        if self.vision:
            self.vision.save_processor(folder)
        self.chat.save(folder, request_defaults)

    def _save_settings(self, folder: Path) -> None:
        """The quantization and image settings that an adapter was trained under."""
        if self.quantize:
            quantization.save(self.quantize, folder)
        if self.vision:
            self.vision.save_settings(folder)

    def _attach(self, adapter: SavedAdapter, model: Any, name: str) -> Any:
        renamed = getattr(model, "_checkpoint_conversion_mapping", None) or {}
        if self.chat.config.model_type in _LOADED_AS_TEXT:  # other trainers load both halves
            renamed = {r"^model\.language_model\.": "model."}
        return adapter.attach(model, name, self.chat, renamed)

    def _with_new_adapters(self, model: Any) -> Any:
        # Llama 4's router is a linear layer that returns a pair, which PEFT cannot wrap.
        linear = (each for each in model.named_modules() if isinstance(each[1], torch.nn.Linear))
        routers = [name for name, layer in linear if type(layer).__name__.endswith("Router")]
        left_out = "|".join(rf"{re.escape(n)}(\..*)?" for n in non_text_modules(model) + routers)
        settings: Any = {"r": self._options.lora_rank, "lora_alpha": self._options.lora_alpha}
        settings |= {"target_modules": "all-linear", "exclude_modules": left_out or None}
        config = functools.partial(peft.LoraConfig, **settings, task_type="CAUSAL_LM")
        first, *others = self.policies.adapters.values() or ["default"]
        try:
            model = peft.get_peft_model(model, config(), first)
        except ValueError as error:
            problem = f"LoRA does not fit {self.chat.base}"
            raise UsageError(f"{problem}: set lora=false ({error})") from None
        for name in others:
            model.add_adapter(name, config())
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
            settings = quantization.loading_settings(dtype, device)
        elif method in _DEQUANTIZED:
            kind = getattr(transformers, _DEQUANTIZED[method])
            settings["quantization_config"] = kind(dequantize=True)
        model = self._pretrained(loader, dtype, **settings)
        if getattr(model, "is_loaded_in_4bit", False):
            quantization.prepare(model)
        return model

    def _pretrained(self, loader: Any, dtype: torch.dtype, **settings: Any) -> Any:
        return pretrained(loader, self.chat.base, dtype, revision=self.chat.revision, **settings)


def _vision(chat: Chat, options: LearnerOptions) -> Vision | None:
    kind = type(chat.config)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None)
    if Vision.supports(chat) and whole:
        loaded = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole)
        if loaded is whole or kind.model_type in _LOADED_AS_TEXT:
            return Vision(chat, options.image_processor)
        reason = f"the torch engine loads only the text half of {kind.model_type}"
        chat.renderer.text_only_reason = reason
    return None


def non_text_modules(model: Any) -> list[str]:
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


def pretrained(loader: Any, name: str, dtype: torch.dtype, **kwargs: Any) -> Any:
    try:
        model, info = loader.from_pretrained(name, dtype=dtype, output_loading_info=True, **kwargs)
    except OSError as error:
        raise UsageError(f"the weights of {name} cannot be read: {error}") from None
    if missing := sorted(info["missing_keys"]):  # transformers fills them at random
        raise UsageError(f"{name} lacks {len(missing)} weights, such as {missing[0]}")
    return model
