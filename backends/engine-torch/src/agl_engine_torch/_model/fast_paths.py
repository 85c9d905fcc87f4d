"""Turns on each faster path, once it has given transformers' own logits on a few tokens."""

import logging
from typing import Any

import torch
from torch import Tensor

from agl.plugin import EngineError
from agl_engine_torch._layers import attention, cpu
from agl_engine_torch._layers.attention import UnsupportedError
from agl_engine_torch._layers.attention_backends import AttentionParams
from agl_engine_torch._layers.linear import LoRALinear, prepack
from agl_engine_torch._layers.llama import FusedLlama
from agl_engine_torch._layers.tree_layout import TreeLayout
from agl_engine_torch._model.packing import Pack
from agl_engine_torch._model.runner import PROBE, ModelRunner

logger = logging.getLogger("agl")


@torch.no_grad()
def enable_fast_paths(runner: ModelRunner, spare_bytes: int, *, compiled: bool | None) -> None:
    """`compiled` is the `compile` setting. `spare_bytes` may go to a second copy of the weights."""
    if params := _enable_tree_attention(runner):
        runner.supports_trees = True
        _enable_fused_layers(runner, params)
    if runner.device.type == "cpu":
        _enable_cpu_kernels(runner, spare_bytes, compiled=compiled)
    elif runner.fused and (runner.device.type == "cuda" if compiled is None else compiled):
        runner.fused.ops.compile(runner.device, runner.dtype)


def check_batchable(config: Any) -> None:
    """Refuses what breaks only long sequences that share a pass, which a short probe would miss."""
    rope = str(getattr(config, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope:
        raise UnsupportedError("its position encoding depends on the batch's length")
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        raise UnsupportedError("it has chunked_attention layers")


def _enable_tree_attention(runner: ModelRunner) -> dict[int, AttentionParams]:
    """Returns each layer's parameters, or nothing if the model must keep its own attention."""
    model, config = runner.hf_model, runner.config
    kinds = set(getattr(config, "layer_types", None) or ())
    has_window = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", 0)
    try:
        if not model.is_backend_compatible():
            raise UnsupportedError("its attention cannot be replaced")
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise UnsupportedError(f"it has {others.pop()} layers")
        check_batchable(config)
        model.set_attn_implementation(attention.NAME)
        params = _probe(runner)
        if has_window and not any(each.window for each in params.values()):
            raise UnsupportedError("its sliding window is in its mask")
    except Exception as reason:
        model.set_attn_implementation(runner.hf_attention)
        message = "%s cannot take a tree mask (%s): using plain rows, which is slower."
        logger.warning(message, type(model).__name__, reason)
        return {}
    return params


def _enable_fused_layers(runner: ModelRunner, params: dict[int, AttentionParams]) -> None:
    try:
        runner.fused = FusedLlama(runner.decoder, params, runner.switch)
        _probe(runner)
    except (UnsupportedError, AttributeError) as reason:
        runner.fused = None
        logger.debug("Using transformers' own layers: %s", reason)


def _enable_cpu_kernels(runner: ModelRunner, spare_bytes: int, *, compiled: bool | None) -> None:
    try:
        runner.uses_cpu_kernels = compiled is not False and bool(cpu.load())
    except cpu.BuildError as reason:
        level = logging.WARNING if compiled else logging.INFO  # warn only if they were asked for
        logger.log(level, "Going on without the compiled CPU kernels: %s.", reason)
    linears = runner.linears
    if runner.fused:
        head = runner.hf_model.get_output_embeddings().forward
        linears = runner.fused.linears + [head] * isinstance(head, LoRALinear)
        if runner.uses_cpu_kernels and runner.dtype == torch.float32:
            runner.fused.ops.use_cpu_kernels()
    prepack(linears, spare_bytes, use_cpu=runner.uses_cpu_kernels)
    if runner.uses_cpu_kernels and runner.supports_trees:
        try:
            _probe(runner)
        except UnsupportedError:
            message = "the compiled kernels change the model's output: set compile=false"
            raise EngineError(message) from None


def _probe(runner: ModelRunner) -> dict[int, AttentionParams]:
    """Runs a tree of two branches, and returns what each layer asked of its attention."""
    # The branch that we compare comes last, so that any leak from the other reaches it.
    packed, found = Pack(), {}
    packed.add(1, [*PROBE[:2], 10, 11], [])
    packed.add(0, PROBE, packed.paths[1][:2])
    tree = runner.attention(TreeLayout(packed.runs, 0, runner.device), packed.tokens, None)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Tensor:
        if layer in found:
            raise UnsupportedError("a layer attends more than once")
        found[layer] = params
        return tree(layer, q, k, v, params)

    tokens, positions = runner.tensor([packed.tokens, packed.positions])
    states = runner.hidden_states(tokens, positions, attend, runner.tensor(packed.paths[0][-1:]))
    if not runner.logits_agree(runner.logits(states)[0], runner.probe_logits):
        raise UnsupportedError("a tree changes its output")
    return found
