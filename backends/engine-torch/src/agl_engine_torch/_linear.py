"""Frozen linear layers with their LoRA adapters, and the switch between adapters."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from agl_engine_torch._native.kernels import Weight
from agl_engine_torch._products import FEW_ROWS, is_amd, packed, product


@dataclass
class Switch:
    adapter: str | None = ""
    """The LoRA adapter in use. None leaves the base model alone."""
    layers: list[Any] = field(default_factory=list)
    """Those that PEFT still runs, such as a mixture's experts."""
    joined: dict[tuple["Projection", str], Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """The sampler's products, on copies of the adapters. They hold until the weights change."""

    def use(self, adapter: str | None) -> None:
        if adapter == self.adapter:
            return
        self.adapter = adapter
        for layer in self.layers:
            trained = [(weight, weight.requires_grad) for weight in layer.parameters()]
            layer.set_adapter(adapter or [])
            for weight, flag in trained:  # PEFT freezes every other adapter
                weight.requires_grad_(flag)


class Projection:
    """Layers that read the same input, as one product. Their outputs lie side by side."""

    def __init__(self, layers: Sequence[Any], switch: Switch) -> None:
        self._switch = switch
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.weight: Tensor = bases[0].weight
        self._bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        bounds = itertools.accumulate((base.out_features for base in bases), initial=0)
        columns = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        if len(bases) > 1:
            self.weight = torch.cat([base.weight for base in bases])
            for base, own in zip(bases, columns, strict=True):
                base.weight.data = self.weight[own]  # so that there is still one copy
        self._packed: Callable[[Tensor], Tensor] | None = None
        self._native: Weight | None = None
        self._adapters: dict[str | None, list[tuple[slice, Tensor, Tensor, float]]] = {}
        for layer, own in zip(layers, columns, strict=True):
            for name, down in getattr(layer, "lora_A", {}).items():
                part = (own, down.weight, layer.lora_B[name].weight, layer.scaling[name])
                self._adapters.setdefault(name, []).append(part)

    def pack(self, memory: Tensor | None) -> None:
        """Given `memory` for it, the copy is made for the compiled kernel if that can take it."""
        if memory is not None and Weight.takes(self.weight):
            self._native = Weight(self.weight, memory)
        else:
            self._packed = packed(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return (
                self(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
                if x.ndim > 2
                else self(x[None])[0]
            )
        if x.dtype != self.weight.dtype:
            x = x.to(self.weight.dtype)
        name = self._switch.adapter
        parts = self._adapters.get(name, ())
        if not torch.is_inference_mode_enabled():
            factors = [each for _, down, up, _ in parts for each in (down, up)]
            return _Adapted.apply(x, self, parts, *factors)
        if not (name and parts):
            return self.frozen(x)
        if (self, name) not in self._switch.joined:
            self._switch.joined[self, name] = self._join(name)
        return self._switch.joined[self, name](x)

    def frozen(self, x: Tensor) -> Tensor:
        if self._native and _is_ours(x):
            output = self._native(x)
        elif self._packed and 0 < x.shape[0] <= FEW_ROWS:
            output = self._packed(x)
        else:
            output = product(x, self.weight)
        return self._biased(output)

    def _biased(self, output: Tensor) -> Tensor:
        return output if self._bias is None else output.add_(self._bias)

    def _join(self, name: str) -> Callable[[Tensor], Tensor]:
        parts = self._adapters[name]
        downs = torch.cat([down for _, down, _, _ in parts]).T.contiguous().to(self.weight.dtype)
        native, scaled = self._native, [up * scaling for _, _, up, scaling in parts]
        ups, row = downs.new_zeros(downs.shape[1], len(self.weight)), 0
        for (columns, *_), up in zip(parts, scaled, strict=True):
            ups[row : (row := row + up.shape[1]), columns] = up.T
        adapter = native and native.adapter(downs, scaled)

        def project(x: Tensor) -> Tensor:
            if native and adapter and _is_ours(x):
                return self._biased(native(x, adapter))
            return self.frozen(x).addmm_(torch.mm(x, downs), ups)

        return project


def _is_ours(x: Tensor) -> bool:
    """Many rows are left to MKL on Intel's processors, for which it is tuned."""
    return x.shape[0] <= FEW_ROWS or is_amd()


class _Adapted(torch.autograd.Function):
    """Adds each adapter's term in place, where autograd would copy the output for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, parts: Any, *_: Tensor) -> Tensor:
        ctx.projection, ctx.parts = projection, parts
        output = projection.frozen(x)
        if parts:
            downs = torch.cat([down for _, down, _, _ in parts]).to(x.dtype)
            inner = product(x, downs)
            pieces = inner.split([len(down) for _, down, _, _ in parts], 1)
            for (columns, _, up, scaling), piece in zip(parts, pieces, strict=True):
                output[:, columns].addmm_(piece, up.to(x.dtype).T, alpha=scaling)
            ctx.save_for_backward(x, downs, inner)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, parts = gradients[0].contiguous(), ctx.parts
        of_x = product(gradient, ctx.projection.weight.T) if ctx.needs_input_grad[0] else None
        if not parts:
            return of_x, None, None
        x, downs, inner = ctx.saved_tensors
        ranks, of_inner, of_ups = [len(down) for _, down, _, _ in parts], [], []
        for (columns, _, up, scaling), piece in zip(parts, inner.split(ranks, 1), strict=True):
            of_inner.append((gradient[:, columns] @ up.to(x.dtype)).mul_(scaling))
            of_ups.append((piece.T @ gradient[:, columns]).T * scaling)
        pull = torch.cat(of_inner, 1)
        if of_x is not None:
            of_x.addmm_(pull, downs)
        of_factors = zip((pull.T @ x).split(ranks), of_ups, strict=True)
        return of_x, None, None, *itertools.chain.from_iterable(of_factors)


def streamline(model: torch.nn.Module, switch: Switch) -> list[Projection]:
    """Puts every adapter of the model under the switch."""
    projections, inside = [], set()
    for module in model.modules():
        if module in inside:
            continue
        if is_plain(module):
            inside.update(module.modules())
            projections.append(Projection([module], switch))
            vars(module)["forward"] = projections[-1]
        elif isinstance(module, BaseTunerLayer):
            switch.layers.append(module)
            inside.update(part for part in module.modules() if type(part) is torch.nn.Linear)
    return projections


def is_plain(layer: Any) -> bool:
    if type(layer) is lora.Linear and not (layer.lora_variant or any(layer.lora_bias.values())):
        layer = layer.base_layer
    return type(layer) is torch.nn.Linear and not any(p.requires_grad for p in layer.parameters())
