"""Gets each step its groups, and replaces those whose rewards are equal.

With `overlap`, later steps' rollouts run while this one trains.
"""

import asyncio
import itertools
import math
import random
from collections.abc import Coroutine
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from agl.plugin import Run, ScoredGroup, Trajectory, returns
from agl_algorithm_rl._options import LoopOptions, RefillOptions
from agl_algorithm_rl._task_chooser import TaskChooser
from agl_algorithm_rl._temperature import Temperature
from agl_algorithm_rl._trainer_state import TrainerState

Group = list[Trajectory]
_LEAST_PROBE = 4
_FEWEST_GROUPS = 2


@dataclass(frozen=True)
class _Draw:
    index: int
    """The task's row in the training data."""
    step: int
    """The step in which it was drawn."""
    chance: float = 1.0
    """The probability that the task had of being chosen."""


class TaskSampler:
    def __init__(
        self, run: Run, state: TrainerState, options: LoopOptions, refill: RefillOptions | None
    ) -> None:
        """Without `refill`, groups of equal reward are kept."""
        self._run = run
        self._state = state
        self._options = options
        size = len(run.train_tasks)
        self._count = min(options.tasks_per_step, size)
        self._most = min(self._count * (refill.refill if refill else 1), size)
        # Ending a group early only pays if other tasks can take its place.
        can_refill = self._most >= 2 * self._count
        usual = max(_LEAST_PROBE, options.group_size // 4) if can_refill else None
        self._probe = (refill.probe_size or usual) if refill else None
        self._temperature = Temperature(run, state, options.temperature)
        self._chooser = TaskChooser(run.train_tasks, state)
        self._chooses = bool(refill and refill.choose_tasks and size > self._most)
        self._is_selective = self._most > self._count or self._chooses
        self._least = self._count
        """The useful groups after which a step tries no further round of tasks."""
        self._whole_step = self._count, self._probe
        is_free = can_refill and not options.overlap
        is_free &= not {"tasks_per_step", "probe_size"} & run.given
        self._step_seconds = run.step_seconds if is_free else None
        self._sampled_at = self._temperature.value
        self._unbiased = 0
        """How many of the groups that were taken estimate the mean reward."""
        self._running: dict[asyncio.Task[list[Group]], _Draw] = {}
        self._numbers = itertools.count()
        self._taken: list[tuple[_Draw, Group]] = []
        self._useful = 0

    async def take(self) -> list[Group]:
        self._taken, self._useful, self._unbiased = [], 0, 0
        self._sampled_at = self._temperature.value
        if self._step_seconds:
            self._fit_into(self._step_seconds)
        if not self._options.overlap:
            self._numbers = itertools.count()
        while self._useful < self._least and len(self._taken) < self._most:
            await (self._take_the_oldest() if self._options.overlap else self._take_a_round())
            self._unbiased = self._unbiased or len(self._taken)
        if self._options.overlap:
            # The group that filled the step is always a useful one, so it is no fair sample.
            is_filled = self._useful == self._count < len(self._taken)
            self._unbiased = len(self._taken) - is_filled
            self._top_up(self._count)
        groups = [group for _, group in self._taken]
        self._temperature.note(itertools.chain(*groups))
        return groups

    def metrics(self) -> dict[str, float]:
        """The last step's temperature, and its reward as if no task or rollout had been skipped.

        That uses only rollouts that would have run whatever the rewards were: the probes of the
        groups before any refill. Each is weighted by the inverse of its task's chance.
        """
        means, weights, run = [], [], self._run
        for draw, group in self._taken[: self._unbiased] if self._is_selective else ():
            probed = [each.rollout for each in group[: self._probe]]
            values = returns(probed, self._options, run.lowest_return)
            if scored := [value for value in values if value is not None]:
                means.append(fmean(scored))
                weights.append(1 / draw.chance)
        reward = {"reward": fmean(means, weights)} if means else {}
        return reward | {"temperature": self._sampled_at}

    def note_time(self, step_seconds: float) -> None:
        if self._step_seconds and self._useful:
            state, latest = self._state, step_seconds / self._useful
            state.group_seconds = fmean([latest, state.group_seconds or latest])

    def unfinished(self) -> list[int]:
        """The tasks that were drawn and not trained on, for a resumed run to begin with."""
        return [*(draw.index for draw in self._running.values()), *self._state.unfinished]

    async def finish(self) -> None:
        while self._running:
            (group,) = await self._running.popitem()[0]
            await self._drop(group, "unused")

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _fit_into(self, seconds: float) -> None:
        """A short run learns more from many small steps than from a few whole ones.

        Each round of a small step samples slowly, so it has no probe and is seldom refilled.
        """
        fitting = max(round(seconds / (self._state.group_seconds or math.inf)), _FEWEST_GROUPS)
        self._count, self._probe = self._whole_step
        self._least = self._count
        if fitting < self._count:
            self._count, self._least, self._probe = fitting, math.ceil(fitting / 2), None

    async def _take_a_round(self) -> None:
        """Runs enough tasks at once to fill the step, since a large batch samples faster."""
        recent = [varied for _, varied in self._state.recent[-8 * self._count :]]
        enough = math.ceil((self._count - self._useful) * (len(recent) + 1) / (sum(recent) + 1))
        draws = [self._draw() for _ in range(min(enough, self._most - len(self._taken)))]
        for draw, group in zip(draws, await self._collect(draws), strict=True):
            self._keep(draw, group)

    async def _take_the_oldest(self) -> None:
        self._top_up(self._useful)
        await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        oldest = next(task for task in self._running if task.done())
        (group,), draw = oldest.result(), self._running.pop(oldest)
        if self._state.step - draw.step <= self._options.max_staleness:
            self._keep(draw, group)
        else:
            await self._drop(group, "stale")

    def _keep(self, draw: _Draw, group: Group) -> None:
        """Only flat groups are replaced. More tasks would not mend a failed runner or reward."""
        scored = ScoredGroup(group, self._run.selects, self._options)
        flat = self._is_selective and scored.is_flat
        if self._is_selective and (flat or scored.has_signal):
            self._chooser.note(draw.index, varied=scored.has_signal)
        self._taken.append((draw, group))
        self._useful += not flat or self._most == self._count

    def _top_up(self, taken: int) -> None:
        ahead = min(self._options.overlap, self._run.steps - self._state.step)
        while len(self._running) < self._count * (1 + ahead) - taken:
            draw = self._draw()
            self._running[asyncio.create_task(self._collect([draw]))] = draw

    def _collect(self, draws: list[_Draw]) -> Coroutine[Any, Any, list[Group]]:
        run, options = self._run, self._options
        tasks = {next(self._numbers): run.train_tasks[draw.index] for draw in draws}
        return run.collect(
            self._state.step, tasks, options.group_size, self._temperature.value, probe=self._probe
        )

    def _draw(self) -> _Draw:
        run, state = self._run, self._state
        if state.unfinished:
            return _Draw(state.unfinished.pop(0), state.step)
        while True:
            (index,) = state.draw(1, len(run.train_tasks), run.seed, self._options.neighbours)
            chance = self._chooser.chance(index) if self._chooses else 1.0
            if random.Random(f"{run.seed}/choice/{state.tasks_drawn}").random() < chance:
                return _Draw(index, state.step, chance)

    async def _drop(self, group: Group, reason: str) -> None:
        verdicts = {each.rollout.id: each.rollout.reason or reason for each in group}
        await self._run.account(self._state.step, verdicts)
