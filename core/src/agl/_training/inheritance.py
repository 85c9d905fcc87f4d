"""The settings that a run's model keeps wherever it is used, so that it answers as trained."""

from typing import Any

from agl._contracts.errors import UsageError
from agl._contracts.options import options_of
from agl._contracts.registry import load_plugin
from agl._storage.lineage import locate
from agl._training.options import CoreOptions

# What a model must keep from its run, to answer as it did in validation.
_INHERITED = ("engine", "chat_template_kwargs", "reasoning_effort", "max_tokens", "val_temperature")
_INHERITED += ("context_length", "policies", "precision")
_INHERITED += ("max_images", "max_image_bytes", "max_image_pixels")


def inherited(model: str, given: dict[str, Any]) -> dict[str, Any]:
    located = locate(model)
    settings = located[0].record.get("settings", {}) if located else {}
    if located and located[0].record.get("engine") == "endpoint" and not given.get("endpoint"):
        raise UsageError(f"{model} used a model on a server: name it with --set endpoint=URL")
    engine = (
        given.get("engine")
        or settings.get("engine")
        or ("endpoint" if given.get("endpoint") else "torch")
    )
    known = (
        CoreOptions.model_fields.keys()
        | options_of(load_plugin("engine", engine)).model_fields.keys()
    )
    return {key: settings[key] for key in _INHERITED if key in settings and key in known}
