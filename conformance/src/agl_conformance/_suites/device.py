"""The rules for a device. They need torch, and the hardware."""

import json

from agl_conformance._rules import Subject, Suite, expect

suite = Suite()


@suite.rule(
    fix="Follow agl.plugin.Device: each answer must be plain data of the type that it names."
)
def description(subject: Subject) -> None:
    """It states its priority, type, memory and collective backend, and its libraries' settings."""
    device = subject.plugin()
    expect(isinstance(device.priority, int), "`priority` is no integer")
    expect(device.collective_backend, "`collective_backend` is empty")
    expect(device.dtype() in ("float32", "bfloat16"), f"`dtype` returns {device.dtype()!r}")
    expect(device.memory() > 2**20, f"`memory` returns {device.memory()}, which cannot be bytes")
    for library in ("verl", "vllm"):
        settings = device.settings(library)
        expect(dict(json.loads(json.dumps(settings))) == settings, f"{library}'s are not JSON")


@suite.rule(fix="Have `setup` return a torch device that works, and `dtype` a type that it has.")
def arithmetic(subject: Subject) -> None:
    """Attention and its gradient, in the device's own type, agree with the CPU's float64."""
    import torch

    def gradient(place: str, dtype: torch.dtype) -> torch.Tensor:
        values = torch.randn(1, 4, 32, 16, generator=torch.Generator().manual_seed(0))
        values = values.to(place, dtype).requires_grad_()
        attend = torch.nn.functional.scaled_dot_product_attention
        attend(values, values, values, is_causal=True).square().sum().backward()
        assert values.grad is not None
        return values.grad.cpu().double()

    device = subject.plugin()
    seen, wanted = (
        gradient(device.setup(), getattr(torch, device.dtype())),
        gradient("cpu", torch.float64),
    )
    error = float((seen - wanted).norm() / wanted.norm())
    expect(error < (0.05 if device.dtype() == "bfloat16" else 0.005), f"the error is {error:.1%}")
