"""The command line for a `vllm serve` that the engine starts itself."""

import json
from pathlib import Path
from typing import Any

from agl.plugin import EngineSpec, find_device
from agl_engine_vllm import _adapters
from agl_engine_vllm._options import VLLMOptions
from agl_renderer import Chat

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM builds kernels for


def serve_arguments(
    spec: EngineSpec, options: VLLMOptions, chat: Chat, scratch: Path, *, beside_learner: bool
) -> list[str]:
    """A server with a device to itself takes vLLM's usual share of the memory."""
    arguments = ["serve", chat.base]
    memory = {"gpu_memory_utilization": 0.4} if beside_learner else {}
    for key, value in (memory | _flags(spec, options, chat, scratch)).items():
        name, text = key.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)
        if text.lower() in ("true", "false"):
            arguments.append(f"--{name}" if text.lower() == "true" else f"--no-{name}")
        elif value is not None:
            arguments.append(f"--{name}={text}")
    return arguments


def _flags(spec: EngineSpec, options: VLLMOptions, chat: Chat, scratch: Path) -> dict[str, Any]:
    flags = find_device(spec.device).settings("vllm") | {
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        # The learner recomputes llguidance's masks, so the server must use the same library.
        "structured_outputs_config": {"backend": "guidance"},
        # -1 is the longest that fits. The model's own limit may need more than the whole GPU.
        "max_model_len": options.context_length or -1,
    }
    flags |= {"revision": chat.revision, "tokenizer_revision": chat.revision}
    if chat.new_ids:  # the server needs the added tokens' text for grammars and stop strings
        chat.save(tokenizer := scratch / "tokenizer")
        flags["tokenizer"] = str(tokenizer)
    if options.precision != "auto":
        flags["dtype"] = options.precision
    rank = options.lora_rank
    if experts := _adapters.has_experts(chat.config):
        rank *= 2  # PEFT doubles the rank on an expert's merged gate and up projections
    if chat.adapter:
        rank = _adapters.rank(Path(chat.adapter))
    if spec.training or chat.adapter:
        fitting = next((each for each in _RANKS if each >= rank), rank)
        flags |= {"enable_lora": True, "max_lora_rank": fitting, "max_loras": 2}
        flags["enable_mixed_moe_lora_format"] = experts or None
    return flags | {key.replace("-", "_"): value for key, value in options.vllm_flags.items()}
