"""The `torch` engine: one copy of the weights both samples and trains."""

import importlib.util
import logging
import shutil

from agl.plugin import SIMULATED_USER, EngineSpec
from agl_engine_torch._learner.learner import TorchLearner
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._reward_model import RewardModel
from agl_engine_torch._sampler.sampler import TorchSampler
from agl_renderer import PairedEngine

logger = logging.getLogger("agl")


class TorchEngine(PairedEngine):
    Options = TorchOptions
    conformance = "agl_engine_torch._conformance"
    reward_model = RewardModel

    def __init__(self, spec: EngineSpec, options: TorchOptions) -> None:
        self._model = model = SharedModel(spec, options)
        self._suits_vllm = options.lora and not (
            model.source.policies.patterns or model.source.quantize or model.source.vision
        )
        # Under a new adapter lie the very weights that the run began with.
        is_changed = model.source.saved or model.source.quantize
        self._keeps_start = spec.training and options.lora and not is_changed
        learner = TorchLearner(spec, options, model)
        super().__init__(spec, model.source.chat, TorchSampler(model, options, learner), learner)

    async def start(self) -> None:
        await super().start()
        if not self.spec.training:  # it loads nothing more, and a distillation teacher scores
            await self.learner.start()
        elif self._suits_vllm and self._model.runner.device.type == "cuda" and _has_vllm():
            logger.info("vLLM may sample faster on this GPU: try --set engine=vllm")

    def policy_of(self, agent: str | None) -> str | None:
        if agent == SIMULATED_USER and self._keeps_start:
            return None
        return self._model.source.policies.of(agent)


def _has_vllm() -> bool:
    return bool(shutil.which("vllm") or importlib.util.find_spec("vllm"))
