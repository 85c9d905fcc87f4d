"""A prefix that several micro-batches share, computed once forward and once backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agl_engine_torch._model.packing import Pack
from agl_engine_torch._model.runner import ModelRunner


class SharedPrefix:
    """Micro-batches read detached copies of its keys and values, where their gradients add up."""

    def __init__(self, runner: ModelRunner, tokens: list[int]) -> None:
        self._runner, self._length = runner, len(tokens)
        self._computed: dict[int, tuple[Tensor, Tensor]] = {}
        if tokens:
            runner.packed_hidden_states(Pack.of(tokens), [], join_kv=self._record)
        self._detached = {
            layer: [each.detach().requires_grad_(each.requires_grad) for each in pair]
            for layer, pair in self._computed.items()
        }

    def hidden_states(self, packed: Pack, wanted: Sequence[int]) -> Tensor:
        """Runs a pack that follows this prefix."""
        return self._runner.packed_hidden_states(packed, wanted, self._length, self._prepend)

    def backward(self) -> None:
        """Sends the summed gradients back through the prefix's own pass."""
        pending = [
            (computed, leaf.grad)
            for layer, leaves in self._detached.items()
            for computed, leaf in zip(self._computed[layer], leaves, strict=True)
            if leaf.grad is not None
        ]
        if pending:
            tensors, gradients = zip(*pending, strict=True)
            torch.autograd.backward(tensors, gradients)

    def _record(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._computed.setdefault(layer, (keys, values))  # checkpointing runs a layer twice
        return keys, values

    def _prepend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self._detached:
            return keys, values
        prefix_keys, prefix_values = self._detached[layer]
        return torch.cat([prefix_keys, keys]), torch.cat([prefix_values, values])
