"""The methods whose advantage is how far a rollout beat the others on its task."""

import math
from collections.abc import Sequence
from typing import TypeVar

from agl import AGLError
from agl.plugin import load_function
from agl_algorithm_rl import _credit
from agl_algorithm_rl._advantages import ADVANTAGES, assemble
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import AdvantageOptions, RefillOptions

Settings = TypeVar("Settings", bound=AdvantageOptions)


class GroupRelative(Loop[Settings]):
    """The training loop, up to a `Batch` of calls with advantages. A subclass adds `update`."""

    keeps_equal = False
    """Whether a group of equal rewards still teaches it something."""

    def __init__(self, options: Settings) -> None:
        super().__init__(options)
        name = options.advantages or "grpo"
        self._advantages = ADVANTAGES.get(name) or load_function(name)
        self._credit = _credit.choose(options)

    def advantages(self, returns: list[float]) -> Sequence[float]:
        """From the returns of one task's rollouts, which are not all equal, to one for each."""
        return self._advantages(returns)

    def refill_options(self) -> RefillOptions | None:
        return None if self.keeps_equal else self.options

    async def assemble(self, groups: Groups) -> Batch:
        how = (self.options, self._credit, self._checked)
        return assemble(
            groups,
            self.run.selects,
            *how,
            keeps_equal=self.keeps_equal,
            success_reward=self.run.success_reward,
        )

    def _checked(self, returns: list[float]) -> list[float]:
        found = [float(each) for each in self.advantages(list(returns))]
        if len(found) != len(returns) or not all(map(math.isfinite, found)):
            raise AGLError(
                f"`advantages` gave {found} for the returns {returns}: give a number for each"
            )
        return found
