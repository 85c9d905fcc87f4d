"""SFT: imitate the policy's own best rollouts, a teacher's, or a file of chats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl import UsageError
from agl.plugin import capabilities, reaches, skip_reason
from agl_algorithm_rl import _demonstrations
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._chats import read_chat
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import SFTOptions
from agl_algorithm_rl._sft_update import sft_update


class SFT(Loop[SFTOptions]):
    Options = SFTOptions
    reference_share = 1.0

    @property
    def trains_on_tasks(self) -> bool:
        return not (self.options.chats or self.options.teacher)

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        super().check(train_tasks, val_tasks)
        if self.options.chats:
            for number, row in enumerate(train_tasks, 1):
                read_chat(row, number)

    async def prepare(self) -> None:
        options, self._examples = self.options, []
        if not (options.chats or options.teacher):
            return
        if not isinstance(self.engine, capabilities.Renders):
            raise UsageError("this engine cannot turn given replies into tokens: use engine=torch")
        self._encoder = self.engine
        if options.chats:
            self._examples = _demonstrations.from_chats(self._encoder, self.run)
        elif options.teacher:
            self._taught = await _demonstrations.teachers_rollouts(self.run, Path(options.teacher))

    async def next_batch(self) -> Batch:
        if self.options.teacher and not self._examples:  # after the first validation
            taught = await _demonstrations.without_held_out(self._taught, self.run)
            self._examples, self._taught = (
                _demonstrations.from_teacher(
                    self._encoder, self.run, taught, self.options.teacher, self.options.min_reward
                ),
                [],
            )
        if not (size := len(self._examples)):
            return await super().next_batch()
        count, neighbours = min(self.options.tasks_per_step, size), self.options.neighbours
        drawn = self.state.draw(count, size, self.run.seed, neighbours)
        return Batch([[(call, 1.0) for call in self._examples[index]] for index in drawn])

    async def assemble(self, groups: Groups) -> Batch:
        batch, floor = Batch(), self.options.min_reward
        for subgroup in batch.subgroups(groups, self.run.selects, self.options):
            # Without min_reward, equal rewards may all be wrong answers.
            reason = skip_reason(subgroup) if floor is None else None
            finished = [each for each in subgroup if each.finished]
            best = max((each.total for each in finished), default=0.0)
            for each in finished:
                if (
                    not reason
                    and reaches(each.total, best)
                    and (floor is None or reaches(best, floor))
                ):
                    batch.add(each, [1.0] * len(each.calls))
            batch.drop(subgroup, reason or "not_best")
        return batch

    async def update(self, batch: Batch, rate_factor: float) -> dict[str, float]:
        return await sft_update(self.learner, batch.triplets, rate_factor)
