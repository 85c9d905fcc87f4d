"""A layer's work between its products, through `torch.compile` where that is wanted and works."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger("agl")


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight).to(weight.dtype)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin).to(x.dtype)


def gate(x: Tensor) -> Tensor:
    gates, values = x.chunk(2, -1)
    return torch.nn.functional.silu(gates) * values


class Elementwise:
    def __init__(self) -> None:
        self.norm: Callable[..., Tensor] = norm
        self.rotate: Callable[..., Tensor] = rotate
        self.gate: Callable[..., Tensor] = gate

    def compile(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Tries both directions now, since a backward pass is compiled only when it first runs."""
        draws = torch.Generator().manual_seed(0)

        def sample(*shape: int) -> Tensor:
            return torch.randn(shape, generator=draws).to(device)

        cases: dict[Any, tuple[Any, ...]] = {
            norm: (sample(5, 64), sample(64).to(dtype), 1e-6),
            rotate: (sample(5, 3, 64).to(dtype), sample(5, 1, 64), sample(5, 1, 64)),
            gate: (sample(5, 64).to(dtype),),
        }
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
        self.norm, self.rotate, self.gate = compiled
        return True


@torch.enable_grad()
def _with_gradient(function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    output = function(x := x.clone().requires_grad_(), *others)
    (gradient,) = torch.autograd.grad(output.float().square().sum(), x)
    return torch.cat([output.detach().flatten(), gradient.flatten()]).float()
