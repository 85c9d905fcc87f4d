"""Frozen linear layers with their LoRA adapters, and the switch between adapters."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from agl_engine_torch._layers import cpu
from agl_engine_torch._layers.matmul import CAN_PACK, FEW_ROWS, is_amd, matmul, prepacked_matmul

T = TypeVar("T")


@dataclass
class AdapterSwitch:
    adapter: str | None = ""
    """The LoRA adapter in use. None leaves the base model alone."""
    layers: list[Any] = field(default_factory=list)
    """The adapted layers that PEFT still runs itself, such as a mixture's experts."""
    cached: dict[tuple[object, str | None], Any] = field(default_factory=dict)
    """Copies of trained weights, laid out for inference. Stale once those change."""

    def cache(self, key: object, make: Callable[[], T]) -> T:
        """Made once for each adapter, and each version of its weights."""
        if (key, self.adapter) not in self.cached:
            self.cached[key, self.adapter] = make()
        return self.cached[key, self.adapter]

    def use(self, adapter: str | None) -> None:
        if adapter == self.adapter:
            return
        self.adapter = adapter
        for layer in self.layers:
            trained = [(weight, weight.requires_grad) for weight in layer.parameters()]
            layer.set_adapter(adapter or [])
            for weight, flag in trained:  # PEFT freezes every other adapter
                weight.requires_grad_(flag)


class LoRALinear:
    """One or more layers with the same input, such as Q, K and V, merged into one matmul."""

    def __init__(self, layers: Sequence[Any], switch: AdapterSwitch) -> None:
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
        self._prepacked_matmul: Callable[[Tensor], Tensor] | None = None
        self._packed_for_kernel: cpu.PackedLinear | None = None
        self._adapters: dict[str | None, list[tuple[slice, Tensor, Tensor, float]]] = {}
        for layer, own in zip(layers, columns, strict=True):
            for name, down in getattr(layer, "lora_A", {}).items():
                part = (own, down.weight, layer.lora_B[name].weight, layer.scaling[name])
                self._adapters.setdefault(name, []).append(part)

    def use_packed(self, panels: Tensor | None) -> None:
        if panels is None:
            self._prepacked_matmul = prepacked_matmul(self.weight)
        else:
            self._packed_for_kernel = cpu.PackedLinear(panels, self._bias)

    def packed(self) -> cpu.PackedLinear | None:
        """With the adapter in use, if the compiled kernel takes it."""
        if not ((base := self._packed_for_kernel) and self._switch.adapter in self._adapters):
            return base
        return self._switch.cache(self, lambda: base.with_lora(*self._factors()))

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], len(self.weight))
        if x.dtype != self.weight.dtype:
            x = x.to(self.weight.dtype)
        parts = self._adapters.get(self._switch.adapter, ())
        if not torch.is_inference_mode_enabled():
            factors = [each for _, down, up, _ in parts for each in (down, up)]
            return _LoRAFunction.apply(x, self, parts, *factors)
        if not parts:
            return self.base_forward(x)
        if _prefers_cpu_kernel(x) and (packed := self.packed()):
            return packed(x)
        downs, ups = self._switch.cache((self, "dense"), self._dense_factors)
        return self.base_forward(x).addmm_(torch.mm(x, downs), ups)

    def base_forward(self, x: Tensor) -> Tensor:
        if self._packed_for_kernel and _prefers_cpu_kernel(x):
            return self._packed_for_kernel(x)
        if self._prepacked_matmul and 0 < x.shape[0] <= FEW_ROWS:
            output = self._prepacked_matmul(x)
        else:
            output = matmul(x, self.weight)
        return output if self._bias is None else output.add_(self._bias)

    def _factors(self) -> tuple[Tensor, list[Tensor]]:
        """Every A side by side, and each scaled B."""
        parts = self._adapters[self._switch.adapter]
        downs = torch.cat([down for _, down, _, _ in parts]).T.contiguous().to(self.weight.dtype)
        return downs, [up * scaling for _, _, up, scaling in parts]

    def _dense_factors(self) -> tuple[Tensor, Tensor]:
        downs, scaled = self._factors()
        ups, row = downs.new_zeros(downs.shape[1], len(self.weight)), 0
        for (columns, *_), up in zip(self._adapters[self._switch.adapter], scaled, strict=True):
            ups[row : (row := row + up.shape[1]), columns] = up.T
        return downs, ups


def _prefers_cpu_kernel(x: Tensor) -> bool:
    """On Intel's processors a large batch is left to MKL, which is tuned for them."""
    return x.shape[0] <= FEW_ROWS or is_amd()


class _LoRAFunction(torch.autograd.Function):
    """Adds each adapter's term in place, where autograd would copy the output for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: LoRALinear, parts: Any, *_: Tensor) -> Tensor:
        ctx.linear, ctx.parts = linear, parts
        output = linear.base_forward(x)
        if parts:
            downs = torch.cat([down for _, down, _, _ in parts]).to(x.dtype)
            inner = matmul(x, downs)
            pieces = inner.split([len(down) for _, down, _, _ in parts], 1)
            for (columns, _, up, scaling), piece in zip(parts, pieces, strict=True):
                output[:, columns].addmm_(piece, up.to(x.dtype).T, alpha=scaling)
            ctx.save_for_backward(x, downs, inner)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, parts = gradients[0].contiguous(), ctx.parts
        grad_x = matmul(gradient, ctx.linear.weight.T) if ctx.needs_input_grad[0] else None
        if not parts:
            return grad_x, None, None
        x, downs, inner = ctx.saved_tensors
        ranks, grad_inners, grad_ups = [len(down) for _, down, _, _ in parts], [], []
        for (columns, _, up, scaling), piece in zip(parts, inner.split(ranks, 1), strict=True):
            grad_inners.append((gradient[:, columns] @ up.to(x.dtype)).mul_(scaling))
            grad_ups.append((piece.T @ gradient[:, columns]).T * scaling)
        grad_inner = torch.cat(grad_inners, 1)
        if grad_x is not None:
            grad_x.addmm_(grad_inner, downs)
        grad_factors = zip((grad_inner.T @ x).split(ranks), grad_ups, strict=True)
        return grad_x, None, None, *itertools.chain.from_iterable(grad_factors)


def patch_linears(model: torch.nn.Module, switch: AdapterSwitch) -> list[LoRALinear]:
    """Replaces each supported layer's `forward`, and puts every adapter under the switch."""
    linears, inside = [], set()
    for module in model.modules():
        if module in inside:
            continue
        if is_supported_linear(module):
            inside.update(module.modules())
            linears.append(LoRALinear([module], switch))
            vars(module)["forward"] = linears[-1]
        elif isinstance(module, BaseTunerLayer):
            switch.layers.append(module)
            inside.update(part for part in module.modules() if type(part) is torch.nn.Linear)
    return linears


def cast_once(model: torch.nn.Module, switch: AdapterSwitch, dtype: torch.dtype) -> None:
    """Has trained float32 layers sample from a copy, which autocast would make for each token."""

    def forward(layer: torch.nn.Linear, x: Tensor) -> Tensor:
        linear = torch.nn.functional.linear
        if not (torch.is_inference_mode_enabled() and torch.is_autocast_enabled(x.device.type)):
            return linear(x, layer.weight, layer.bias)
        weights = layer.named_parameters
        return linear(x, **switch.cache(layer, lambda: {n: w.to(dtype) for n, w in weights()}))

    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.requires_grad:
            vars(layer)["forward"] = functools.partial(forward, layer)


def prepack(linears: Sequence[LoRALinear], spare_bytes: int, *, use_cpu: bool) -> None:
    """Speeds up decoding on a CPU with a second copy of the frozen weights, if that fits."""
    weights = [linear.weight for linear in linears]
    if CAN_PACK and sum(weight.nbytes for weight in weights) <= spare_bytes:
        copies = cpu.pack_weights(weights) if use_cpu else [None] * len(weights)
        for linear, copy in zip(linears, copies, strict=True):
            linear.use_packed(copy)


def is_supported_linear(layer: Any) -> bool:
    """Whether it is a frozen `nn.Linear`, bare or under standard LoRA."""
    if type(layer) is lora.Linear and not (layer.lora_variant or any(layer.lora_bias.values())):
        layer = layer.base_layer
    return type(layer) is torch.nn.Linear and not any(p.requires_grad for p in layer.parameters())
