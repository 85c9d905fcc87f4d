"""RMSNorm, rotary positions and SwiGLU: in plain PyTorch, by `torch.compile`, or in C++."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agl_engine_torch._layers import cpu

logger = logging.getLogger("agl")

_MAX_VARIANTS = 64


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight).to(weight.dtype)


def apply_rope(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    gates, values = x.chunk(2, -1)
    return torch.nn.functional.silu(gates) * values


class ElementwiseOps:
    def __init__(self) -> None:
        self.rms_norm: Callable[..., Tensor] = rms_norm
        self.apply_rope: Callable[..., Tensor] = apply_rope
        self.silu_and_mul: Callable[..., Tensor] = silu_and_mul

    def use_cpu_kernels(self) -> None:
        self.rms_norm = _with_fallback(cpu.rms_norm, rms_norm)
        self.apply_rope = _with_fallback(cpu.apply_rope, apply_rope)
        self.silu_and_mul = _with_fallback(cpu.silu_and_mul, silu_and_mul)

    def compile(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Checks the backward passes now too, or they would first be compiled in mid-training."""
        rng = torch.Generator().manual_seed(0)

        def sample(*shape: int) -> Tensor:
            return torch.randn(shape, generator=rng).to(device)

        cases: dict[Any, tuple[Any, ...]] = {
            rms_norm: (sample(5, 64), sample(64).to(dtype), 1e-6),
            apply_rope: (sample(5, 3, 64).to(dtype), sample(5, 1, 64), sample(5, 1, 64)),
            silu_and_mul: (sample(5, 64).to(dtype),),
        }
        # A function is compiled for each type, rank and mode of autograd, and again for one row.
        config: Any = importlib.import_module("torch._dynamo").config
        config.recompile_limit = max(config.recompile_limit, _MAX_VARIANTS)
        try:
            compiled = [torch.compile(function, dynamic=True) for function in cases]
            for fast, (plain, arguments) in zip(compiled, cases.items(), strict=True):
                ours, theirs = (_with_gradient(each, *arguments) for each in (plain, fast))
                if not (ours - theirs).norm() < 0.02 * ours.norm():
                    raise RuntimeError(f"it changes the result of {plain.__name__}")
        except Exception as reason:
            cause = str(reason).strip().partition("\n")[0]
            logger.warning("torch.compile does not work here (%s): going on without.", cause)
            return False
        self.rms_norm, self.apply_rope, self.silu_and_mul = compiled
        return True


def _with_fallback(kernel: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *inputs: plain(*inputs) if (output := kernel(*inputs)) is None else output


@torch.enable_grad()
def _with_gradient(function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    output = function(x := x.clone().requires_grad_(), *others)
    (gradient,) = torch.autograd.grad(output.float().square().sum(), x)
    return torch.cat([output.detach().flatten(), gradient.flatten()]).float()
