"""Metrics as TensorBoard's files, in the run folder."""

import contextlib
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agl import UsageError
from agl.plugin import LoggerSpec


class TensorBoard:
    def __init__(self) -> None:
        if not importlib.util.find_spec("tensorboardX"):
            raise UsageError("log_to=tensorboard needs tensorboardX: pip install tensorboardX")

    @contextlib.contextmanager
    def logging(self, spec: LoggerSpec) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        library: Any = importlib.import_module("tensorboardX")
        # Its files are named by the second, and a quick resume would overwrite the last.
        naming = {"filename_suffix": f".{time.time_ns()}", "purge_step": spec.first_step}
        with library.SummaryWriter(str(spec.folder / "tensorboard"), **naming) as writer:

            def log(step: int, metrics: Mapping[str, float]) -> None:
                for name, value in metrics.items():
                    writer.add_scalar(name, value, step)
                writer.flush()

            yield log
