"""Each C++ kernel against plain PyTorch. Attention's comparison is in test_attention.py."""

import pytest
import torch
from torch_harness import CAN_COMPILE

from agl_engine_torch._layers import cpu, elementwise

pytestmark = pytest.mark.skipif(not CAN_COMPILE, reason="the kernels need AVX2 and a compiler")


@pytest.fixture(autouse=True, params=[1, 3], ids="{} threads".format)
def threads(request, monkeypatch):
    for module in (cpu.kernels, cpu.packed):
        monkeypatch.setattr(module, "_threads", lambda: request.param)
    torch.manual_seed(0)


def inputs_of(name, rows, width):
    if name == "apply_rope":
        angles = torch.randn(rows, 1, width // 2)
        cos, sin = angles.cos(), angles.sin()
        heads = torch.randn(rows, 5, width)[:, :3]  # with a gap after each token, as Q and K have
        return heads, torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    x = 3 * torch.randn(rows, width)
    return (x, torch.randn(width), 1e-6) if name == "rms_norm" else (x,)


@pytest.mark.parametrize("name", ["rms_norm", "apply_rope", "silu_and_mul"])
def test_an_elementwise_kernel_has_the_plain_output_and_gradient(name):
    kernel, plain = getattr(cpu, name), getattr(elementwise, name)
    for rows in (1, 7, 70):
        x, *others = inputs_of(name, rows, 64)
        torch.testing.assert_close(kernel(x, *others), plain(x, *others))
        found, wanted = (each(x.requires_grad_(), *others) for each in (kernel, plain))
        grad_output = torch.randn_like(wanted)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, x, grad_output) for y in (found, wanted))
        )
    assert kernel(*inputs_of(name, 7, 24)) is None  # a width that it does not support


def test_the_packed_matmul_takes_any_number_of_rows():
    weight, downs = torch.randn(96, 50).bfloat16().float(), torch.randn(50, 32)
    ups = [torch.randn(64, 16), torch.randn(32, 16)]
    panels, inexact = cpu.pack_weights([weight, weight + 1e-4])
    assert inexact is None
    packed = cpu.PackedLinear(panels, bias := torch.randn(96)).with_lora(downs, ups)
    for rows in (*range(15), 97, 200):
        x = torch.randn(rows, 50)
        wanted = x @ weight.T + x @ downs @ torch.block_diag(*ups).T + bias
        torch.testing.assert_close(packed(x), wanted, atol=1e-4, rtol=1e-4)
