"""An adapter's files, as vLLM reads them."""

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TEXT_LAYERS = re.compile(r"(?<!\w)model\.layers\.")


def has_experts(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "num_experts_per_tok", None))


def adapts_experts(folder: Path) -> bool:
    """PEFT keeps all experts of a layer in one tensor, which vLLM must be told."""
    return bool(_config(folder).get("target_parameters"))


def rank(folder: Path) -> int:
    config = _config(folder)
    return max([config["r"], *(config.get("rank_pattern") or {}).values()])


def served_copy(source: Path, config: Any, scratch: Path, *, scrambled: bool = False) -> Path:
    """A `scrambled` one changes every reply, and so shows whether a server applies it."""
    weights, settings = safetensors.torch.load_file(source / _WEIGHTS), json.dumps(_config(source))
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
    (folder / _CONFIG).write_text(settings, encoding="utf-8")
    for path in (scratch, folder, *folder.iterdir()):
        path.chmod(0o755)  # a server that we joined may be another user's
    return folder


def _config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / _CONFIG).read_text(encoding="utf-8"))
