"""The `vllm` engine: vLLM samples, and the torch learner trains a LoRA adapter for it."""

import dataclasses
from pathlib import Path

from agl import UsageError
from agl.plugin import EngineSpec
from agl_engine_torch import TorchLearner
from agl_engine_vllm._options import VLLMOptions
from agl_engine_vllm._sampler import VLLMSampler
from agl_renderer import Chat, PairedEngine


class VLLMEngine(PairedEngine):
    Options = VLLMOptions
    conformance = "agl_engine_torch._conformance"

    def __init__(self, spec: EngineSpec, options: VLLMOptions) -> None:
        if spec.training and not options.lora:
            raise UsageError(
                "the vllm engine serves a LoRA adapter: use --algorithm verl to train all weights"
            )
        if Path(spec.model, "policies.json").is_file():
            raise UsageError(f"{spec.model} has several policies: use the torch engine")
        chat = Chat(spec.model, options.context_length, spec.pins)
        sampler = VLLMSampler(spec, options, chat)
        learner = TorchLearner(dataclasses.replace(spec, pins=chat.pins), options)
        if learner.quantized:
            raise UsageError(
                "vLLM would sample from other weights than the 4-bit ones that are trained: "
                "use the torch engine, or what `agl export` makes of such a run"
            )
        super().__init__(spec, chat, sampler, learner)
