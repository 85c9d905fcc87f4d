"""Moves what verl saved into the run's own checkpoints, where it resumes and serves as a model."""

import json
import shutil
from pathlib import Path

import safetensors.torch

_LORA = "lora_train_meta.json"
_INNER = "global_step_{}"  # verl reads the version from this name


def verls_state(checkpoint: Path) -> Path | None:
    """None at step 0, which holds no weights."""
    return next(checkpoint.resolve().glob(_INNER.format("*")), None)


def adopt(scratch: Path, version: int, base: str, folder: Path) -> None:
    actor = Path(shutil.move(scratch / _INNER.format(version), folder)) / "actor"
    if (actor / _LORA).exists():
        _write_adapter(actor, base, folder)
    else:
        for path in (actor / "huggingface").iterdir():
            path.rename(folder / path.name)


def _write_adapter(actor: Path, base: str, folder: Path) -> None:
    """With LoRA, what verl calls the model has PEFT's names, and no loader takes it."""
    weights = {}
    for path in (actor / "huggingface").glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as saved:
            names = [name for name in saved.keys() if ".lora_" in name]  # noqa: SIM118
            weights |= {name.replace(".default.", "."): saved.get_tensor(name) for name in names}
        path.unlink()
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in weights})
    about = {"peft_type": "LORA", "base_model_name_or_path": base, "target_modules": targets}
    config = json.loads((actor / _LORA).read_text(encoding="utf-8")) | about
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
