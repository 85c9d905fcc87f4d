"""The `tinker` engine: the weights are on a Tinker server, and only tokens travel."""

from agl.plugin import EngineSpec
from agl_engine_tinker._learner import TinkerLearner
from agl_engine_tinker._model import SERVER_PIN, RemoteModel
from agl_engine_tinker._options import TinkerOptions
from agl_engine_tinker._sampler import TinkerSampler
from agl_renderer import PairedEngine


class TinkerEngine(PairedEngine):
    Options = TinkerOptions
    conformance = "agl_engine_tinker._conformance"

    def __init__(self, spec: EngineSpec, options: TinkerOptions) -> None:
        self._model = model = RemoteModel(spec, options)
        learner = TinkerLearner(spec, options, model)
        super().__init__(spec, model.chat, TinkerSampler(model, learner), learner)

    def pins(self) -> dict[str, str]:
        return super().pins() | {SERVER_PIN: self._model.service.url}
