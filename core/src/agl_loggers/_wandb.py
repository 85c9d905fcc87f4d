"""Metrics as a run of Weights & Biases."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agl import UsageError
from agl.plugin import LoggerSpec


class WandB:
    def __init__(self) -> None:
        if not importlib.util.find_spec("wandb"):
            raise UsageError("log_to=wandb needs wandb: pip install wandb")

    @contextlib.contextmanager
    def logging(self, spec: LoggerSpec) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        library: Any = importlib.import_module("wandb")
        try:
            run = library.init(
                project=os.environ.get("WANDB_PROJECT", "agl"),
                name=os.environ.get("WANDB_NAME", spec.folder.resolve().name),
                id=spec.run,
                resume="allow",
                dir=spec.folder,
                config=dict(spec.settings),
                settings={"console": "off"},
            )
        except library.Error as error:
            fix = "run `wandb login`, or set WANDB_MODE=offline"
            raise UsageError(f"Weights & Biases cannot start ({error}): {fix}") from None
        with run:
            # Its own counter cannot go back, and a resumed run's steps do.
            run.define_metric("*", step_metric="step")
            yield lambda step, metrics: run.log({**metrics, "step": step})
