"""Progress on standard error: a line for each step, and on a terminal a live bar below them."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rich import progress
from rich.console import Console
from rich.text import Text

logger = logging.getLogger("agl")

_QUIET_SECONDS = 15  # between lines of progress, where there is no terminal for a bar
_PHASES = {"train": "rollouts", "val": "validation", "eval": "evaluation"}


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{seconds:02d}s"


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self._console.print(Text(record.getMessage(), style), soft_wrap=True)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the write that matters."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class Progress:
    def __init__(self, tokens: Callable[[], int]) -> None:
        self._tokens = tokens
        self._console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._summary = ""
        self._validation = ""
        self._ends: float | None = None
        self.begin(0, 0)

    @contextlib.contextmanager
    def shown(self, log_file: Path) -> Iterator[None]:
        to_file = _LogFile(log_file, encoding="utf-8", errors="backslashreplace")
        to_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        with contextlib.ExitStack() as stack:
            stack.callback(to_file.close)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.DEBUG)
            logger.propagate = False
            for handler in (to_file, _ConsoleHandler(self._console)):
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
            if self._console.is_terminal:
                stack.enter_context(self._bar)
            yield

    def begin(self, step: int, steps: int) -> None:
        self._steps, self._quiet_until = steps, time.monotonic() + _QUIET_SECONDS
        self._first = (step, time.monotonic())
        self._last = (self._tokens(), time.monotonic())

    def plan(self, steps: int, seconds_left: float) -> None:
        self._steps, self._ends = steps, time.monotonic() + seconds_left

    def rollouts(self, mode: str, done: int, total: int) -> None:
        text = f"{_PHASES[mode]} {done}/{total}  {self._summary}"
        if (
            mode != "train"
            and not self._console.is_terminal
            and time.monotonic() > self._quiet_until
        ):
            logger.info("%s %d/%d", _PHASES[mode], done, total)
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        if self._steps:
            self._bar.update(self._task, description=text)
        else:
            self._bar.update(self._task, description=text, completed=done, total=total)

    def step_done(self, step: int, metrics: Mapping[str, float]) -> None:
        now, (tokens, since) = time.monotonic(), self._last
        self._last, self._quiet_until = (self._tokens(), now), now + _QUIET_SECONDS
        parts = [f"step {step}/{self._steps}"]
        if "reward" in metrics:
            parts.append(f"reward {metrics['reward']:.3f}")
        if "reference_loss" in metrics:
            parts.append(f"imitating, loss {metrics['reference_loss']:.3f}")
        if "val_reward" in metrics:
            self._validation = f"val {metrics['val_reward']:.3f}"
        parts += [
            self._validation,
            f"{(self._tokens() - tokens) / max(now - since, 1e-9):.0f} tok/s",
        ]
        first_step, started = self._first
        if self._ends and step < self._steps:
            parts.append(f"{duration(max(0, self._ends - now))} left")
        elif step > first_step:
            left = (now - started) / (step - first_step) * (self._steps - step)
            parts.append(f"{duration(left)} left")
        else:
            self._first = (step, now)
        self._summary = "  ".join(part for part in parts if part)
        self._bar.update(self._task, description=self._summary, completed=step, total=self._steps)
        # The bar keeps the last validation score. A log line shows it only at its own step.
        stale = "" if "val_reward" in metrics else self._validation
        logger.info("%s", "  ".join(part for part in parts if part and part != stale))
