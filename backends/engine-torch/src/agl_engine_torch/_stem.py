"""The prefix that a whole batch shares, computed once for all of its micro-batches."""

import torch

from agl_engine_torch._network import Network
from agl_engine_torch._packing import Pack


class Stem:
    """Micro-batches read its keys and values, and leave their gradients here until `backward`."""

    def __init__(self, network: Network, tokens: list[int]) -> None:
        self.length = len(tokens)
        self._computed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        if tokens:
            packed = Pack()
            packed.add(0, tokens, [])
            network.pack_states(packed, [], remember=self._keep)
        self._leaves = {
            layer: [each.detach().requires_grad_(each.requires_grad) for each in pair]
            for layer, pair in self._computed.items()
        }

    def _keep(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._computed.setdefault(layer, (keys, values))  # checkpointing runs a layer twice
        return keys, values

    def before(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._leaves:
            return keys, values
        stem_keys, stem_values = self._leaves[layer]
        return torch.cat([stem_keys, keys]), torch.cat([stem_values, values])

    def backward(self) -> None:
        pending = [
            (computed, leaf.grad)
            for layer, leaves in self._leaves.items()
            for computed, leaf in zip(self._computed[layer], leaves, strict=True)
            if leaf.grad is not None
        ]
        if pending:
            tensors, gradients = zip(*pending, strict=True)
            torch.autograd.backward(tensors, gradients)
