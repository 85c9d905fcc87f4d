"""Gets each step its groups. With `overlap`, later steps' rollouts run while this one trains."""

import asyncio
from dataclasses import dataclass

from agl.plugin import Run, Trajectory
from agl_algorithm_rl._options import LoopOptions
from agl_algorithm_rl._position import Position

Group = list[Trajectory]


@dataclass(frozen=True)
class _Order:
    index: int
    """Of its task."""
    step: int
    """The first that could train on it."""


class Supply:
    def __init__(self, run: Run, position: Position, options: LoopOptions) -> None:
        self._run = run
        self._position = position
        self._options = options
        self._count = min(options.tasks_per_step, len(run.train_tasks))
        self._orders: dict[asyncio.Task[list[Group]], _Order] = {}
        self._ordered = 0

    async def take(self) -> list[Group]:
        run, options, step = self._run, self._options, self._position.step
        if not options.overlap:
            tasks = [run.train_tasks[self._next_index()] for _ in range(self._count)]
            return await run.collect(step, tasks, options.group_size, options.temperature)
        groups: list[Group] = []
        while len(groups) < self._count:
            self._top_up(len(groups))
            await asyncio.wait(self._orders, return_when=asyncio.FIRST_COMPLETED)
            oldest = next(task for task in self._orders if task.done())
            (group,), order = oldest.result(), self._orders.pop(oldest)
            if step - order.step <= options.max_staleness:
                groups.append(group)
            else:
                await self._drop(group, "stale")
        self._top_up(len(groups))
        return groups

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

    def _top_up(self, taken: int) -> None:
        run, options, step = self._run, self._options, self._position.step
        wanted = self._count * (1 + min(options.overlap, run.steps - step)) - taken
        while len(self._orders) < wanted:
            order = _Order(self._next_index(), step)
            task = {self._ordered: run.train_tasks[order.index]}
            collecting = run.collect(step, task, options.group_size, options.temperature)
            self._orders[asyncio.create_task(collecting)] = order
            self._ordered += 1

    def _next_index(self) -> int:
        if self._position.unfinished:
            return self._position.unfinished.pop(0)
        return self._position.draw(1, len(self._run.train_tasks), self._run.seed)[0]

    async def _drop(self, group: Group, reason: str) -> None:
        verdicts = {each.rollout.id: each.rollout.reason or reason for each in group}
        await self._run.account(self._position.step, verdicts)
