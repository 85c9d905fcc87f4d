"""Unpacks the adapter that Tinker sends into a PEFT folder, if PEFT can load all of it."""

import json
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors
import torch
import transformers

from agl.plugin import EngineError
from agl_renderer import Chat

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DAMAGED = (tarfile.TarError, EOFError, FileNotFoundError, ValueError)
UNCONVERTED = "tinker-adapter"
"""Where an adapter stays if PEFT would skip some of its weights."""


def unpack(archive: Path, folder: Path, chat: Chat) -> None:
    (own := folder / UNCONVERTED).mkdir(exist_ok=True)
    try:
        with tarfile.open(archive) as files:
            for member in files:
                name = PurePosixPath(member.name).name
                if name in (CONFIG, WEIGHTS) and (source := files.extractfile(member)):
                    with (own / name).open("wb") as out:
                        shutil.copyfileobj(source, out)
        config = json.loads((own / CONFIG).read_bytes())
        with safetensors.safe_open(own / WEIGHTS, "pt") as weights:
            keys = list(weights.keys())
    except (*_DAMAGED, safetensors.SafetensorError) as error:
        raise EngineError(f"Tinker sent a damaged adapter ({error}): run again") from None
    layers = {key.removeprefix("base_model.model.").rpartition(".lora_")[0] for key in keys}
    if not (layers and layers <= _linear_layers(chat.config)):
        return
    # SkyRL leaves target_modules empty, and PEFT would then load only q_proj and v_proj.
    config |= {"target_modules": sorted(layers), "base_model_name_or_path": chat.base}
    config |= {"revision": chat.revision, "task_type": "CAUSAL_LM"}
    (own / WEIGHTS).replace(folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")
    shutil.rmtree(own)


def _linear_layers(config: Any) -> set[str]:
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = kind.from_config(config)
    return {name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
