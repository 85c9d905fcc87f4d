"""The `torch` engine: one copy of the weights both samples and trains."""

from agl.plugin import EngineSpec
from agl_engine_torch._learner.learner import TorchLearner
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._reward_model import RewardModel
from agl_engine_torch._sampler.sampler import TorchSampler
from agl_renderer import PairedEngine


class TorchEngine(PairedEngine):
    Options = TorchOptions
    conformance = "agl_engine_torch._conformance"
    reward_model = RewardModel

    def __init__(self, spec: EngineSpec, options: TorchOptions) -> None:
        self._model = model = SharedModel(spec, options)
        learner = TorchLearner(spec, options, model)
        super().__init__(spec, model.source.chat, TorchSampler(model, options, learner), learner)

    async def start(self) -> None:
        await super().start()
        if not self.spec.training:  # it loads nothing more, and a distillation teacher scores
            await self.learner.start()

    def policy_of(self, agent: str | None) -> str | None:
        return self._model.source.policies.of(agent)
