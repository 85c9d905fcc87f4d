"""The README of an exported model, in the form that the Hugging Face hub reads."""

import logging
import os
from pathlib import Path

import yaml

from agl._contracts.errors import AGLError
from agl._reports.run_contents import opened
from agl._storage.run_folder import RunFolder

logger = logging.getLogger("agl")

_SETTINGS = ("learning_rate", "tasks_per_step", "group_size", "temperature", "lora_rank", "seed")
_STEERED = {"learning_rate", "tasks_per_step", "temperature"}  # unless the user gave them


async def model_card(folder: RunFolder, checkpoint: Path, *, is_adapter: bool) -> str:
    """It holds no path, task or reply, since it is meant to be published."""
    settings, step = folder.record["settings"], int(checkpoint.name.removeprefix("step-"))
    base = settings["model"]
    on_hub = not (os.path.isabs(base) or os.path.exists(base) or "@" in base)
    head = {"library_name": "peft" if is_adapter else "transformers", "tags": ["agl"]}
    head |= {"base_model": base} if on_hub else {}
    method = settings["algorithm"].rpartition(":")[2]
    steered = _STEERED.difference(folder.record.get("given", _STEERED))
    known = [key for key in _SETTINGS if settings.get(key) is not None and key not in steered]
    lines = [
        f"---\n{yaml.safe_dump(head)}---\n",
        f"# {base if on_hub else Path(base).name}, trained as an agent\n",
        f"Trained with AGL for {step} steps, by the algorithm `{method}`. "
        "Use the chat template in this folder: it is the one that was trained.\n",
        "| setting | value |\n|---|---|",
        *(f"| `{key}` | {settings[key]} |" for key in known),
    ]
    if scores := await _validations(folder, step):
        score = "a judge's preference over step 0" if settings.get("judge") else "mean reward"
        lines += [
            f"\n| step | {score} on held-out tasks | standard error |\n|---|---|---|",
            *scores,
        ]
    return "\n".join(lines) + "\n"


async def _validations(folder: RunFolder, last: int) -> list[str]:
    try:
        async with opened(folder.path) as (_, store):
            history = await store.metrics(folder.id)
    except AGLError as error:
        logger.warning("The model card has no scores, since %s", error)
        return []
    return [
        f"| {step} | {values['val_reward']:.3f} | {values.get('val_error', 0):.3f} |"
        for step, values in history.items()
        if "val_reward" in values and step <= last
    ]
