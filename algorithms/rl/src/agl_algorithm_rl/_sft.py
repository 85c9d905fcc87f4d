"""SFT: imitate the policy's own best rollouts, a teacher's, or a file of chats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl.plugin import capabilities, reaches, why_incomparable
from agl_algorithm_rl import _demonstrations
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._chats import read_chat
from agl_algorithm_rl._engines import needing
from agl_algorithm_rl._imitation import imitate
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import SFTOptions


class SFT(Loop[SFTOptions]):
    Options = SFTOptions
    reference_share = 1.0

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        super().check(train_tasks, val_tasks)
        if self.options.chats:
            for number, row in enumerate(train_tasks, 1):
                read_chat(row, number)

    async def prepare(self) -> None:
        options, self._examples = self.options, []
        if options.chats:
            self._examples = _demonstrations.from_chats(
                needing(self.engine, capabilities.Encodes, "chats"), self.run
            )
        elif options.teacher:
            self._encoder = needing(self.engine, capabilities.Encodes, "teacher")
            self._taught = await _demonstrations.teachers_rollouts(self.run, Path(options.teacher))

    async def next_batch(self) -> Batch:
        if self.options.teacher and not self._examples:  # only now has a validation run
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
        drawn = self.position.draw(count, size, self.run.seed, neighbours)
        return Batch([[(call, 1.0) for call in self._examples[index]] for index in drawn])

    async def assemble(self, groups: Groups) -> Batch:
        batch, floor = Batch(), self.options.min_reward
        for rivals in batch.rivals(groups, self.run.selects, self.options):
            # With no floor, a group of equals may as well be all wrong.
            reason = why_incomparable(rivals) if floor is None else None
            finished = [each for each in rivals if each.finished]
            best = max((each.total for each in finished), default=0.0)
            for each in finished:
                if (
                    not reason
                    and reaches(each.total, best)
                    and (floor is None or reaches(best, floor))
                ):
                    batch.take(each, [1.0] * len(each.calls))
            batch.leave(rivals, reason or "not_best")
        return batch

    async def learn(self, batch: Batch) -> dict[str, float]:
        return await imitate(self.engine, batch.triplets)
