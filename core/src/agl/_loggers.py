"""The `log_to` setting: each step's metrics also go to TensorBoard or Weights & Biases."""

import contextlib
import importlib
import importlib.util
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agl._errors import UsageError, describe
from agl._folder import RunFolder
from agl._run import Listener

_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(_MODULES[name]):
            raise UsageError(f"log_to={name} needs {_MODULES[name]}: install agl-core[{name}]")


@contextlib.contextmanager
def logging_to(name: str, folder: RunFolder, first_step: int) -> Iterator[Listener]:
    """Steps from `first_step` on take the place of any that an interrupted run logged."""
    library: Any = importlib.import_module(_MODULES[name])
    opened = _tensorboard if name == "tensorboard" else _wandb
    with opened(library, folder, first_step) as listener:
        yield listener


@contextlib.contextmanager
def _tensorboard(library: Any, folder: RunFolder, first_step: int) -> Iterator[Listener]:
    # Its files are named by the second, and a quick resume would overwrite the last.
    naming = {"filename_suffix": f".{time.time_ns()}", "purge_step": first_step}
    with library.SummaryWriter(str(folder.path / "tensorboard"), **naming) as writer:

        def log(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log


@contextlib.contextmanager
def _wandb(library: Any, folder: RunFolder, first_step: int) -> Iterator[Listener]:
    try:
        run = library.init(
            project=os.environ.get("WANDB_PROJECT", "agl"),
            name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
            id=folder.id,
            resume="allow",
            dir=folder.path,
            config=folder.record["settings"],
            settings={"console": "off"},
        )
    except library.Error as error:
        fix = "run `wandb login`, or set WANDB_MODE=offline"
        raise UsageError(f"Weights & Biases cannot start ({describe(error)}): {fix}") from None
    with run:
        # Its own counter cannot go back, and a resumed run's steps do.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({**metrics, "step": step})
