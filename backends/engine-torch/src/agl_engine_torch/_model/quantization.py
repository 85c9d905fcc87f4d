"""QLoRA: the frozen weights in 4 bits, through bitsandbytes."""

import importlib.util
import json
import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from agl import UsageError

logger = logging.getLogger("agl")

FORMAT = 1
_FILE = "quantization.json"


def saved_in(folder: Path) -> str | None:
    """How the base was quantized when this adapter was trained. None if it was not."""
    if not (folder / _FILE).is_file():
        return None
    saved = json.loads((folder / _FILE).read_text(encoding="utf-8"))
    if saved["format"] != FORMAT:
        raise UsageError(f"{folder} has format {saved['format']}: upgrade AGL")
    return saved["quantize"]


def save(quantize: str, folder: Path) -> None:
    text = json.dumps({"format": FORMAT, "quantize": quantize})
    (folder / _FILE).write_text(text, encoding="utf-8")


def check_installed() -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UsageError("quantize=4bit needs bitsandbytes: pip install accelerate bitsandbytes")


def loading_settings(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def prepare(model: Any) -> None:
    for module in model.modules():
        # Or its first no-grad call repacks the weight into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if any(".experts." in name and each.ndim == 3 for name, each in model.named_parameters()):
        logger.warning("bitsandbytes leaves a mixture's experts as they are, so it saves little.")
