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

from agl.plugin import Run, Trajectory, is_flat, returns, sides, why_incomparable
from agl_algorithm_rl._choice import Chooser
from agl_algorithm_rl._options import LoopOptions, SignalOptions
from agl_algorithm_rl._position import Position

Group = list[Trajectory]
_LEAST_PROBE = 4


@dataclass(frozen=True)
class _Order:
    index: int
    """Of its task."""
    step: int
    """The first that could train on it."""
    chance: float = 1.0
    """With which its task was chosen."""


class Supply:
    def __init__(
        self, run: Run, position: Position, options: LoopOptions, signal: SignalOptions | None
    ) -> None:
        """With no `signal`, a group of equal rewards is as good as any."""
        self._run = run
        self._position = position
        self._options = options
        size = len(run.train_tasks)
        self._count = min(options.tasks_per_step, size)
        self._most = min(self._count * (signal.refill if signal else 1), size)
        # Ending a group early only pays if other tasks can take its place.
        can_refill = self._most >= 2 * self._count
        usual = max(_LEAST_PROBE, options.group_size // 4) if can_refill else None
        self._probe = (signal.probe_size or usual) if signal else None
        self._chooser = Chooser(run.train_tasks, position)
        self._chooses = bool(signal and signal.choose_tasks and size > self._most)
        self._is_selective = self._most > self._count or self._chooses
        self._unbiased = 0
        """How many of the groups that were taken estimate the mean reward."""
        self._orders: dict[asyncio.Task[list[Group]], _Order] = {}
        self._numbers = itertools.count()
        self._taken: list[tuple[_Order, Group]] = []
        self._useful = 0

    async def take(self) -> list[Group]:
        self._taken, self._useful, self._unbiased = [], 0, 0
        if not self._options.overlap:
            self._numbers = itertools.count()
        while self._useful < self._count and len(self._taken) < self._most:
            await (self._take_the_oldest() if self._options.overlap else self._take_a_round())
            self._unbiased = self._unbiased or len(self._taken)
        if self._options.overlap:
            # The group that filled the step is always a useful one, so it is no fair sample.
            is_filled = self._useful == self._count < len(self._taken)
            self._unbiased = len(self._taken) - is_filled
            self._top_up(self._count)
        return [group for _, group in self._taken]

    def metrics(self) -> dict[str, float]:
        """The last step's reward, as if no task had been skipped and no group had ended early.

        It rests on the rollouts that would have run whatever they earned: each group's probe, in
        the groups whose number was fixed beforehand.
        """
        means, weights, run = [], [], self._run
        for order, group in self._taken[: self._unbiased] if self._is_selective else ():
            probed = [each.rollout for each in group[: self._probe]]
            values = returns(probed, self._options, run.lowest_return)
            if scored := [value for value in values if value is not None]:
                means.append(fmean(scored))
                weights.append(1 / order.chance)
        return {"reward": fmean(means, weights)} if means else {}

    def unfinished(self) -> list[int]:
        """The tasks that were drawn and not trained on, for a resumed run to begin with."""
        return [*(order.index for order in self._orders.values()), *self._position.unfinished]

    async def finish(self) -> None:
        while self._orders:
            (group,) = await self._orders.popitem()[0]
            await self._drop(group, "unused")

    async def cancel(self) -> None:
        for task in self._orders:
            task.cancel()
        await asyncio.gather(*self._orders, return_exceptions=True)

    async def _take_a_round(self) -> None:
        """As many tasks as should fill the step, at once: the sampler is faster on many."""
        recent = [varied for _, varied in self._position.recent[-8 * self._count :]]
        enough = math.ceil((self._count - self._useful) * (len(recent) + 1) / (sum(recent) + 1))
        orders = [self._order() for _ in range(min(enough, self._most - len(self._taken)))]
        for order, group in zip(orders, await self._collect(orders), strict=True):
            self._keep(order, group)

    async def _take_the_oldest(self) -> None:
        self._top_up(self._useful)
        await asyncio.wait(self._orders, return_when=asyncio.FIRST_COMPLETED)
        oldest = next(task for task in self._orders if task.done())
        (group,), order = oldest.result(), self._orders.pop(oldest)
        if self._position.step - order.step <= self._options.max_staleness:
            self._keep(order, group)
        else:
            await self._drop(group, "stale")

    def _keep(self, order: _Order, group: Group) -> None:
        """A group that the world broke is not replaced: more tasks would not mend that."""
        selects = self._run.selects
        flat = self._is_selective and is_flat(group, selects, self._options)
        is_varied = not all(map(why_incomparable, sides(group, selects, self._options)))
        if self._is_selective and (flat or is_varied):
            self._chooser.note(order.index, varied=is_varied)
        self._taken.append((order, group))
        self._useful += not flat or self._most == self._count

    def _top_up(self, taken: int) -> None:
        ahead = min(self._options.overlap, self._run.steps - self._position.step)
        while len(self._orders) < self._count * (1 + ahead) - taken:
            order = self._order()
            self._orders[asyncio.create_task(self._collect([order]))] = order

    def _collect(self, orders: list[_Order]) -> Coroutine[Any, Any, list[Group]]:
        run, options = self._run, self._options
        tasks = {next(self._numbers): run.train_tasks[order.index] for order in orders}
        return run.collect(
            self._position.step, tasks, options.group_size, options.temperature, probe=self._probe
        )

    def _order(self) -> _Order:
        run, position = self._run, self._position
        if position.unfinished:
            return _Order(position.unfinished.pop(0), position.step)
        while True:
            (index,) = position.draw(1, len(run.train_tasks), run.seed, self._options.neighbours)
            chance = self._chooser.chance(index) if self._chooses else 1.0
            if random.Random(f"{run.seed}/choice/{position.tasks_drawn}").random() < chance:
                return _Order(index, position.step, chance)

    async def _drop(self, group: Group, reason: str) -> None:
        verdicts = {each.rollout.id: each.rollout.reason or reason for each in group}
        await self._run.account(self._position.step, verdicts)
