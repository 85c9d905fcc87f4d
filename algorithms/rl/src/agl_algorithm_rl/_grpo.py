"""GRPO: a rollout's advantage is how far it beat the others on its task."""

from agl_algorithm_rl import _credit
from agl_algorithm_rl._advantages import assemble
from agl_algorithm_rl._batch import Batch, Groups
from agl_algorithm_rl._loop import Loop
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._updates import improve


class GRPO(Loop[GRPOOptions]):
    Options = GRPOOptions

    async def prepare(self) -> None:
        self._credit = _credit.choose(self.options)
        if self.options.kl_coef:
            await self.engine.keep_reference()

    async def assemble(self, groups: Groups) -> Batch:
        return assemble(groups, self.run.selects, self.options, self._credit)

    async def learn(self, batch: Batch) -> dict[str, float]:
        return await improve(self.engine, batch, self.options)
