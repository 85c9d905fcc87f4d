"""Float32 kernels for x86 CPUs, compiled by `load` where there is a C++ compiler.

They cover what torch's own are slow at: a few rows times a large weight, attention with a small
batch, and chains of elementwise work. They take tensors and numbers, and know nothing of the
layers. One returns None for inputs that it does not support, and its caller then uses the plain
PyTorch version, which is also the reference in tests.
"""

from agl_engine_torch._layers.cpu.build import BuildError, load
from agl_engine_torch._layers.cpu.kernels import (
    apply_rope,
    decode_attention,
    rms_norm,
    silu_and_mul,
    tree_attention,
)
from agl_engine_torch._layers.cpu.packed import (
    PackedDecoder,
    PackedLayer,
    PackedLinear,
    pack_weights,
)
from agl_engine_torch._layers.cpu.structures import Step

__all__ = [
    "BuildError",
    "PackedDecoder",
    "PackedLayer",
    "PackedLinear",
    "Step",
    "load",
    "pack_weights",
]
__all__ += ["apply_rope", "decode_attention", "rms_norm", "silu_and_mul", "tree_attention"]
