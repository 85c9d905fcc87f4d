"""The run's engine: our renderer, verl's inference servers and verl's training workers."""

from agl import UsageError
from agl.plugin import EngineSpec
from agl_algorithm_verl._cluster import Cluster
from agl_algorithm_verl._learner import VerlLearner
from agl_algorithm_verl._options import VerlOptions
from agl_algorithm_verl._sampler import VerlSampler
from agl_renderer import Chat, Prompt, SamplingEngine


class VerlEngine(SamplingEngine):
    """The algorithm starts its learner, since verl's config depends on the run."""

    def __init__(self, spec: EngineSpec, options: VerlOptions) -> None:
        chat = Chat(spec.model, options.max_prompt_tokens + options.max_response_tokens, spec.pins)
        if chat.adapter:
            raise UsageError(f"{spec.model} is a LoRA adapter: start from what `agl export` makes")
        self.cluster = Cluster()
        super().__init__(chat, sampler := VerlSampler(self.cluster, options))
        self.learner = VerlLearner(self.cluster, sampler, chat.base)
        self.learner.only_temperature = options.temperature  # a batch of verl's has just one
        self._options = options

    def default_max_tokens(self, prompt: Prompt) -> int:
        return self._options.max_response_tokens
