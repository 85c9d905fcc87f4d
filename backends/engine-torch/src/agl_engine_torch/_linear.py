"""Faster linear layers, with the same results and no second copy of any weight."""

import functools
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MANY_ROWS = 192


@dataclass
class Switch:
    adapter: str | None = ""
    """The LoRA adapter in use. None leaves the base model alone."""
    layers: list[Any] = field(default_factory=list)
    """Those that PEFT still runs, such as a mixture's experts."""

    def use(self, adapter: str | None) -> None:
        if adapter == self.adapter:
            return
        self.adapter = adapter
        for layer in self.layers:
            trained = [(weight, weight.requires_grad) for weight in layer.parameters()]
            layer.set_adapter(adapter or [])
            for weight, flag in trained:  # PEFT freezes every other adapter
                weight.requires_grad_(flag)


def streamline(model: torch.nn.Module, switch: Switch) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear and not module.weight.requires_grad:
            weight = module.weight
            is_ours = weight.is_cpu and weight.dtype == torch.float32 and _mkl_is_slow()
            if is_ours:
                vars(module)["forward"] = functools.partial(_frozen_forward, module)
            if _HAS_AVX512 or not is_ours:
                # Column-major: the few rows of a decoding step multiply up to twice as fast.
                weight.data = weight.data.T.contiguous().T
        elif type(module) is lora.Linear and _is_plain(module):
            adapters = {
                name: (down.weight, module.lora_B[name].weight, module.scaling[name])
                for name, down in module.lora_A.items()
            }
            module.forward = functools.partial(_lora_forward, module.base_layer, adapters, switch)
        elif isinstance(module, BaseTunerLayer):
            switch.layers.append(module)


def _is_plain(layer: lora.Linear) -> bool:
    return not (layer.lora_variant or any(layer.lora_bias.values()))


@functools.cache
def _mkl_is_slow() -> bool:
    """On AMD's processors MKL leaves the widest instructions unused, and oneDNN does not."""
    info = Path("/proc/cpuinfo")
    processor = info.read_text() if info.exists() else platform.processor()
    return "AuthenticAMD" in processor and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows = x.numel() // x.shape[-1]
    if _HAS_AVX512 or rows <= 2:
        onednn: Any = torch.ops.mkldnn._linear_pointwise
        return onednn(x, weight, bias, "none", [], "")
    # With no AVX-512 to leave unused, MKL is the faster, and more so with the larger factor first.
    if rows > _MANY_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    product = (weight @ x.reshape(rows, -1).T).T.unflatten(0, x.shape[:-1])
    product = product.clone(memory_format=torch.contiguous_format)
    return product if bias is None else product.add_(bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: torch.nn.Linear) -> torch.Tensor:
        ctx.layer = layer
        return _product(x, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _product(gradients[0], ctx.layer.weight.T, None), None


def _frozen_forward(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    return (
        _FrozenLinear.apply(x, layer) if x.requires_grad else _product(x, layer.weight, layer.bias)
    )


def _lora_forward(
    base: Any, adapters: dict[str, Any], switch: Switch, x: torch.Tensor
) -> torch.Tensor:
    """PEFT's sum, with its multiply, scale and add in one call."""
    if switch.adapter is None:
        return base(x)
    down, up, scaling = adapters[switch.adapter]
    rows = x.reshape(-1, x.shape[-1])
    output = torch.addmm(base(rows), rows @ down.T, up.T, alpha=scaling)
    return output.view(*x.shape[:-1], -1)
