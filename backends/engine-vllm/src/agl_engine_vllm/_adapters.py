"""An adapter's files, as vLLM reads them."""

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from agl import UsageError

_WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TEXT_LAYERS = re.compile(r"(?<!\w)model\.layers\.")
_LORA_WEIGHT = re.compile(r"(?!.*\.lm_head\.).*\.lora_[AB]\.weight")
# vLLM refuses some of these, and silently ignores the rest.
_SETTINGS = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "use_qalora")
_SETTINGS += ("layer_replication", "use_bdlora", "kasa_config", "monteclora_config")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq")


def check_servable(folder: Path) -> None:
    """vLLM applies only LoRA's two matrices, and not every model's output layer takes them."""
    config = _config(folder)
    found = [key for key in _SETTINGS if config.get(key)]
    if config["peft_type"] != "LORA":
        found.append(f"peft_type {config['peft_type']}")
    if config.get("bias", "none") != "none":
        found.append("bias")
    if str(config.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        found.append(f"init_lora_weights {config['init_lora_weights']}")
    if found := found or [key for key in _weights(folder) if not _LORA_WEIGHT.fullmatch(key)]:
        raise UsageError(
            f"vLLM cannot apply the {found[0]} of the adapter {folder}: use the torch engine, or "
            "a model with the adapter merged in"
        )


def has_experts(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "num_experts_per_tok", None))


def adapts_experts(folder: Path) -> bool:
    """PEFT keeps all experts of a layer in one tensor, which vLLM must be told."""
    return bool(_config(folder).get("target_parameters"))


def rank(folder: Path) -> int:
    config = _config(folder)
    return max([config["r"], *(config.get("rank_pattern") or {}).values()])


def served_copy(source: Path, config: Any, scratch: Path, *, scrambled: bool = False) -> Path:
    """Copies an adapter for vLLM. `scrambled` randomises it, to test that a server applies it."""
    weights, own = _weights(source), _config(source)
    settings = json.dumps(own if adapts_experts(source) else _with_one_scaling(own, weights))
    # We load Qwen3.5 without its vision half, and vLLM matches keys to the published model's.
    if config.model_type.startswith("qwen3_5") and config.get_text_config() is not config:
        published = functools.partial(_TEXT_LAYERS.sub, "model.language_model.layers.")
        weights, settings = {published(k): v for k, v in weights.items()}, published(settings)
    draws = torch.Generator().manual_seed(0)
    for key, weight in weights.items():
        if scrambled and "lora_B" in key:
            weights[key] = 0.3 * torch.randn(weight.shape, generator=draws).to(weight.dtype)
    folder = Path(tempfile.mkdtemp(prefix="adapter-", dir=scratch))
    safetensors.torch.save_file(weights, folder / _WEIGHTS)
    (folder / CONFIG).write_text(settings, encoding="utf-8")
    for path in (scratch, folder, *folder.iterdir()):
        path.chmod(0o755)  # a server that we joined may be another user's
    return folder


def _with_one_scaling(config: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Older vLLMs ignore `rank_pattern` and `alpha_pattern`, so fold those into the weights."""
    ranks, alphas = (config.get(key) or {} for key in ("rank_pattern", "alpha_pattern"))
    power, alpha = 0.5 if config.get("use_rslora") else 1, config["lora_alpha"]
    usual = alpha / config["r"] ** power
    for key, weight in weights.items() if ranks or alphas else ():
        layer, is_up, _ = key.removeprefix("base_model.model.").partition(".lora_B.")
        if is_up:
            own = next((v for k, v in alphas.items() if re.match(rf"(.*\.)?({k})$", layer)), alpha)
            weights[key] = weight.float() * (own / weight.shape[1] ** power / usual)
    return config | {"alpha_pattern": {key: usual * rank**power for key, rank in ranks.items()}}


def _weights(folder: Path) -> dict[str, Any]:
    if (folder / _WEIGHTS).is_file():
        return safetensors.torch.load_file(folder / _WEIGHTS)
    if not (pickled := folder / "adapter_model.bin").is_file():
        raise UsageError(f"the adapter {folder} has no {_WEIGHTS}")
    return torch.load(pickled, map_location="cpu", weights_only=True)


def _config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / CONFIG).read_text(encoding="utf-8"))
