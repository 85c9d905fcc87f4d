"""Settings that come from a stored run: all when it resumes, and some wherever its model goes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from agl._contracts.capabilities import BringsEngine
from agl._contracts.errors import UsageError
from agl._contracts.masking import HIDDEN
from agl._contracts.options import Options, options_of
from agl._contracts.registry import load_plugin, missing_package
from agl._storage.checkpoints import STATE
from agl._storage.lineage import locate
from agl._storage.run_folder import RunFolder
from agl._storage.versioned_files import read_versioned
from agl._training.options import CoreOptions, chosen_engine

Use = Literal["train", "eval", "host"]

# How the model is prompted, and where it stops.
_ALWAYS = ("chat_template_kwargs", "reasoning_effort", "max_tokens", "max_calls", "context_length")
_ALWAYS += ("max_images", "max_image_bytes", "max_image_pixels")
_ALWAYS += ("user_model", "user_engine", "user_endpoint")  # whom it talks to
# How it answered in validation. Only evaluation and hosting inherit these.
_INFERENCE_ONLY = ("val_temperature", "policies", "precision")


def with_inherited(values: Mapping[str, Any], use: Use) -> dict[str, Any]:
    """Fills in missing settings from the run that `model` names, if it names one."""
    model, resumed = str(values.get("model") or ""), RunFolder(Path(str(values.get("run") or "")))
    if use == "train" and values.get("run") and resumed.checkpoints.steps():
        return _resumed(values, resumed.record.get("settings", {}))
    if not (located := model and locate(model)):
        return dict(values)
    folder, checkpoint = located
    settings, given = folder.record.get("settings", {}), values.get("endpoint")
    # Weights can be scored on any engine. A model's name is valid only on the run's engine.
    if not given and (
        use == "host" or (use == "eval" and read_versioned(checkpoint / STATE)["model"])
    ):
        if folder.record.get("engine") == "endpoint" and not values.get("engine"):
            raise UsageError(f"{model} used a model on a server: name it with --set endpoint=URL")
        values = {"engine": settings.get("engine"), **values}
    return _with_defaults(
        values, settings, _ALWAYS if use == "train" else (*_ALWAYS, *_INFERENCE_ONLY)
    )


def migrated(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, without the settings that this release no longer has."""
    settings = dict(stored)
    for kind in _option_classes({**stored, **given}):
        settings = kind.migrated(settings)
    return settings


def _resumed(values: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """The record holds defaults too, so the run keeps them even if a release changes them."""
    known = {name for kind in _option_classes({**recorded, **values}) for name in kind.model_fields}
    kept = {
        name: value
        for name, value in migrated(recorded, values).items()
        if name in known and HIDDEN not in str(value)
    }
    return kept | _with_defaults(values, recorded, _ALWAYS)


def _option_classes(settings: Mapping[str, Any]) -> list[type[Options]]:
    algorithm = load_plugin("algorithm", settings.get("algorithm") or "grpo")
    kinds, engine = [CoreOptions, options_of(algorithm)], chosen_engine(settings)
    if not (issubclass(algorithm, BringsEngine) or missing_package("engine", engine)):
        kinds.append(options_of(load_plugin("engine", engine)))
    return kinds


def _with_defaults(
    values: Mapping[str, Any], settings: Mapping[str, Any], names: tuple[str, ...]
) -> dict[str, Any]:
    engine = chosen_engine(values)
    known = set(CoreOptions.model_fields)
    if any(settings.get(name) for name in set(names) - known) and not missing_package(
        "engine", engine
    ):
        known |= options_of(load_plugin("engine", engine)).model_fields.keys()
    merged = {name: settings[name] for name in known & set(names) if name in settings} | dict(
        values
    )
    if isinstance(given := values.get("chat_template_kwargs"), Mapping) and given:
        merged["chat_template_kwargs"] = settings.get("chat_template_kwargs", {}) | given
    return merged
