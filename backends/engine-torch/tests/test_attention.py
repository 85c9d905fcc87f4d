"""Every kernel must give what one dense mask gives, on trees of any shape."""

import random

import pytest
import torch
from torch_harness import CAN_COMPILE

from agl_engine_torch._layers import attention, tree_layout
from agl_engine_torch._layers import attention_backends as backends
from agl_engine_torch._layers.attention import tree_attention
from agl_engine_torch._layers.attention_backends import AttentionParams
from agl_engine_torch._layers.tree_layout import TreeLayout
from agl_engine_torch._model.packing import pack

CPU = torch.device("cpu")


def random_tree(seed, earlier):
    draws = random.Random(seed)
    rows = [draws.choices(range(9), k=draws.choice([1, 40, 300]))]
    for _ in range(7):
        start = draws.choice(rows)[: draws.randrange(200)]
        rows.append(start + draws.choices(range(9), k=draws.choice([1, 3, 20, 150])))
    (packed,) = pack(dict(enumerate(rows)), 10**6)
    return [([*range(earlier), *(p + earlier for p in path)], new) for path, new in packed.runs]


def dense(runs, earlier, query, key, value, params):
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for path, new in runs:
        for end in range(len(path) - new + 1, len(path) + 1):
            visible[path[end - 1] - earlier, path[:end][-(params.window or end) :]] = True
    key, value = (each.repeat_interleave(3, 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    sinks = torch.full((6,), -torch.inf) if params.sinks is None else params.sinks
    sinks = sinks[:, None, None].expand(-1, len(query), 1)
    weights = torch.cat([scores.masked_fill(~visible, -torch.inf), sinks], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], value)


@pytest.mark.parametrize("kernel", ["flash", "plain", "as on a GPU", *["compiled"] * CAN_COMPILE])
@pytest.mark.parametrize("feature", [None, "window", "softcap", "sinks"])
def test_output_and_gradients_equal_a_dense_masks(kernel, feature, monkeypatch):
    if kernel in ("plain", "as on a GPU"):
        monkeypatch.setattr(attention, "backend_for", lambda _: backends.MathBackend())
        monkeypatch.setattr(backends, "_MAX_SCORES", 2**15)
    monkeypatch.setattr(tree_layout, "_WINDOW_QUERIES", 64)
    monkeypatch.setattr("agl_engine_torch._layers.cpu.kernels._threads", lambda: 3)
    for seed, earlier in enumerate((0, 70, 0)):
        runs = random_tree(seed, earlier)
        layout, count = TreeLayout(runs, earlier, CPU), sum(new for _, new in runs)
        if kernel == "as on a GPU":
            layout._on_cpu = False
        shapes = [(count, 6, 16), (earlier + count, 2, 16), (earlier + count, 2, 16), (6,)]
        *tensors, sinks = (torch.randn(shape, requires_grad=True) for shape in shapes)
        features = {"window": 50, "softcap": 0.7, "sinks": sinks}
        params = AttentionParams(0.3, **({feature: features[feature]} if feature else {}))
        found = tree_attention(layout, use_cpu=kernel == "compiled")(0, *tensors, params)
        wanted, pull = dense(runs, earlier, *tensors, params), torch.randn(found.shape)
        inputs = tensors + [sinks] * (feature == "sinks")
        ours, theirs = ((y, *torch.autograd.grad(y, inputs, pull)) for y in (found, wanted))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_long_trunk_and_long_replies_need_no_mask(on_cpu):
    trunk = list(range(20_000))
    runs = [(trunk + list(range(20_000 + 4000 * n, 24_000 + 4000 * n)), 4000) for n in range(3)]
    layout = TreeLayout([(trunk, 20_000), *runs], 0, CPU)
    layout._on_cpu = on_cpu
    assert {part.kind for part in layout.blocks(None)} <= {"causal", "full"}
    assert len(layout.blocks(None)) <= 5


def test_a_flash_kernel_that_is_wrong_is_not_used(monkeypatch, caplog):
    forward = backends.FlashCPUBackend.forward
    assert isinstance(
        backends._flash.__wrapped__(CPU, torch.float32, 4, 2, 8), backends.FlashCPUBackend
    )
    monkeypatch.setattr(
        backends.FlashCPUBackend, "forward", lambda *a: [1.01 * x for x in forward(*a)]
    )
    assert isinstance(
        backends._flash.__wrapped__(CPU, torch.float32, 4, 2, 8), backends.MathBackend
    )
    assert "off by 1.0%" in caplog.text
