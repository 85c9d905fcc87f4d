"""A saved PEFT adapter, whoever trained it. All of it is loaded, or it is refused."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from agl import UsageError
from agl_renderer import Chat

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The PEFT methods that act on each token alone, inside a layer. The others add tokens, mix the
# tokens of a batch, or act in PeftModel.forward, which the engine never calls.
_KINDS = {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "LN_TUNING", "HRA"}
_KINDS |= {"TRAINABLE_TOKENS", "FOURIERFT", "VBLORA", "RANDLORA", "MISS", "ROAD", "SHIRA", "C3A"}
_KINDS |= {"WAVEFT", "DELORA", "GRALORA", "HIRA", "PSOFT", "TINYLORA", "PVERA", "GLORA", "OSF"}
_KINDS |= {"BEFT", "DEFT", "PACA", "PEANUT", "SUPERTUNING", "UNILORA", "FROD"}
_REFUSED_SETTINGS = ("alora_invocation_tokens", "arrow_config")
# With resized embeddings, PEFT saves these a second time, under names that it does not read.
_DUPLICATES = (".modules_to_save.weight", ".modules_to_save.bias", ".trainable_tokens_delta")
# PEFT and transformers raise all of these for files that do not fit.
_LOAD_ERRORS = (OSError, ValueError, KeyError, TypeError, IndexError, RuntimeError, ImportError)


class SavedAdapter:
    """Building one reads no weights."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._frozen: dict[str, Tensor] = {}
        """The base model's weights that it replaces and does not train, such as embeddings."""
        try:
            fields = json.loads(Path(folder, CONFIG).read_bytes())
            config = self._config()
        except _LOAD_ERRORS as error:
            raise self._refusal(f"its {CONFIG} cannot be read ({error!r:.200})") from None
        if fields["peft_type"] not in _KINDS:
            raise self._refusal(f"AGL cannot run its peft_type, {fields['peft_type']}")
        if fields.get("task_type") not in (None, "CAUSAL_LM"):
            raise self._refusal(f"its task_type is {fields['task_type']}, and not CAUSAL_LM")
        # PEFT would ignore a setting that a later release added.
        for key in sorted(fields.keys() - config.to_dict().keys()):
            if fields[key] and (key.startswith("use_") or key.endswith("_config")):
                raise self._refusal(f"this PEFT does not know its {key}: upgrade peft")
        if key := next(filter(fields.get, _REFUSED_SETTINGS), None):
            raise self._refusal(f"AGL cannot run an adapter with {key}")

    def attach(self, model: Any, name: str, chat: Chat, renamed: Mapping[str, str]) -> Any:
        """Returns a PeftModel, in which PEFT has marked what this adapter trains."""
        added = range(0)
        try:
            weights = peft.load_peft_weights(self.folder, device="cpu", key_mapping={**renamed})
            if isinstance(model, peft.PeftModel):
                model.add_adapter(name, self._config())
            else:
                added = _resize(model, weights, chat)
                model = peft.get_peft_model(model, self._config(), name)
            for weight in model.parameters():  # small updates vanish in bfloat16
                if weight.requires_grad:
                    weight.data = weight.data.float()
            report = model.load_adapter(self.folder, name, True, key_mapping={**renamed})
        except (*_LOAD_ERRORS, safetensors.SafetensorError) as error:
            cause = " ".join(str(error).split())[:400]
            raise self._refusal(f"it does not fit {chat.base} ({cause})") from None
        own = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
        state = model.state_dict(keep_vars=True)
        self._frozen = {
            key: weights[key]
            for key in weights.keys() - own.keys()
            if key in state and not state[key].requires_grad
        }
        # PEFT only warns of these.
        if report.missing_keys:
            raise self._refusal(f"it lacks {min(report.missing_keys)}")
        if others := [key for key in report.unexpected_keys if not key.endswith(_DUPLICATES)]:
            raise self._refusal(f"{chat.base} has no place for its {min(others)}")
        self._check_added_rows(model.get_base_model(), added, chat)
        return model

    def add_frozen_weights(self, saved: Path) -> None:
        """Adds them to a folder that PEFT has saved, since it saves only trained weights."""
        if self._frozen:
            weights = self._frozen | safetensors.torch.load_file(saved / WEIGHTS)
            _save_weights(weights, saved)

    def copy(self, out: Path, dtype: torch.dtype, chat: Chat) -> None:
        out.mkdir(parents=True, exist_ok=True)
        fields = json.loads(Path(self.folder, CONFIG).read_bytes())
        fields |= {"base_model_name_or_path": chat.base, "revision": chat.revision}
        (out / CONFIG).write_text(json.dumps(fields, indent=2), encoding="utf-8")
        weights = peft.load_peft_weights(self.folder, device="cpu").items()
        _save_weights({k: v.to(dtype) if v.is_floating_point() else v for k, v in weights}, out)

    @torch.no_grad()
    def merge(self, model: Any) -> Any:
        """The plain model that gives the same logits as this PeftModel."""
        plain = model.eval().get_base_model()
        probe = torch.linspace(0, plain.config.get_text_config().vocab_size - 1, 18).view(9, 2)
        expected, was_tied = plain(input_ids=probe.long()).logits, _untie(plain)
        try:
            merged = model.merge_and_unload()
            gaps = (merged(input_ids=probe.long()).logits - expected).abs().amax((1, 2))
            gap = gaps.median() / expected.abs().max()  # rounding may change a row's expert
            if not gap < 1e-3:
                raise ValueError(f"merging changes its logits by {gap:.1%}")
        except (*_LOAD_ERRORS, AttributeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise self._refusal(
                f"it cannot be merged ({cause}): keep lora=true, and export with --adapter"
            ) from None
        first, last = merged.get_input_embeddings(), merged.get_output_embeddings()
        is_tied = was_tied and torch.equal(first.weight, last.weight)
        if is_tied:
            last.weight = first.weight
        for config in (merged.config, merged.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False) or is_tied:
                config.tie_word_embeddings = first.weight is last.weight
        return merged

    def _config(self) -> Any:
        config = peft.PeftConfig.from_pretrained(self.folder)
        config.inference_mode, config.base_model_name_or_path = False, None
        return config

    @torch.no_grad()
    def _check_added_rows(self, plain: Any, added: range, chat: Chat) -> None:
        """`_resize` filled new embedding rows with NaN. The adapter must have replaced them all."""
        size, device = plain.config.get_text_config().vocab_size, plain.device
        lacking = [id for id in _new_ids(chat) if id >= size]
        if added:
            rows = plain.get_input_embeddings()(torch.tensor(added, device=device))
            with torch.autocast(device.type, torch.bfloat16, enabled=plain.dtype != torch.float32):
                logits = plain(input_ids=torch.tensor([[0]], device=device)).logits[0, 0]
            whole = rows.isfinite().all(1) & logits[added.start :].isfinite()
            lacking += [id for id, is_whole in zip(added, whole, strict=True) if not is_whole]
        if lacking:
            token = chat.tokenizer.decode([min(lacking)])
            raise self._refusal(f"it adds the token {token!r}, but not both of its embeddings")

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"the adapter {self.folder}: {problem}")


def _save_weights(weights: Mapping[str, Tensor], folder: Path) -> None:
    # Copies, since tied weights share memory, and others may be mapped from the file to replace.
    copies = {key: each.clone().contiguous() for key, each in weights.items()}
    safetensors.torch.save_file(copies, folder / WEIGHTS, {"format": "pt"})


def _new_ids(chat: Chat) -> set[int]:
    """The added tokens, except a padding token, which the model never sees."""
    return chat.new_ids - {chat.tokenizer.pad_token_id}


def _resize(model: Any, weights: Mapping[str, Tensor], chat: Chat) -> range:
    """Resizes the embeddings to the adapter's, or else to its tokenizer. Returns the new rows."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name.rpartition(".")[2] for name, each in model.named_modules() if each in layers]
    inner = ("", ".base_layer", ".original_module", ".token_adapter.base_layer")
    endings = tuple(f".{name}{each}.weight" for name in names for each in inner)
    saved = [len(weight) for key, weight in weights.items() if key.endswith(endings)]
    old = len(layers[0].weight)
    new = max(saved or [old, *(id + 1 for id in _new_ids(chat))])
    if new != old:
        model.resize_token_embeddings(new, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[old:] = torch.nan
    return range(old, new)


def _untie(plain: Any) -> bool:
    """Unties adapted embeddings, so that merging one leaves the other alone. True if it did."""

    def inner(layer: Any) -> Any:
        layer = getattr(layer, "token_adapter", layer)
        return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer

    first, last = plain.get_input_embeddings(), plain.get_output_embeddings()
    is_adapted = inner(first) is not first or inner(last) is not last
    if is_tied := is_adapted and inner(first).weight is inner(last).weight:
        inner(last).weight = torch.nn.Parameter(inner(last).weight.clone(), requires_grad=False)
    return is_tied
