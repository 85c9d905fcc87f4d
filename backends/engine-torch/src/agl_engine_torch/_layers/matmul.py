"""The fastest way that torch has to multiply by a frozen weight."""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_onednn: Any = torch.ops.mkldnn
_fbgemm: Any = torch.ops.quantized

CAN_PACK = _CAPABILITY in ("AVX2", "AVX512") and hasattr(_onednn, "_reorder_linear_weight")
FEW_ROWS = 192


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    if x.is_cpu and x.dtype == torch.float32 and len(x) and _mkl_is_slow():
        return _onednn._linear_pointwise(x, weight, None, "none", [], "")
    return torch.mm(x, weight.T)


def prepacked_matmul(weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """`x @ weight.T` for few rows, on a copy laid out in the order that the CPU reads it."""
    if weight.dtype == torch.float32 and _fits_float16(weight):
        halved = _fbgemm.linear_prepack_fp16(weight, None)
        multiply = _fbgemm.linear_dynamic_fp16.default
        return lambda x: multiply(x, halved)  # it computes in float32
    if weight.dtype == torch.bfloat16 and not _onednn._is_mkldnn_bf16_supported():
        return None
    copy, multiply = _onednn._reorder_linear_weight(weight, 16), _onednn._linear_pointwise.default
    return lambda x: multiply(x, copy, None, "none", [], "")


def _fits_float16(weight: Tensor) -> bool:
    """True for weights that were published in 16 bits, to within float32's rounding."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return False
    error = torch.stack([(rows - rows.half()).norm() for rows in weight.split(1024)]).norm()
    return hasattr(_fbgemm, "linear_prepack_fp16") and bool(error <= 2**-24 * weight.norm())


@functools.cache
def is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())


def _mkl_is_slow() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN does not."""
    return is_amd() and _CAPABILITY == "AVX512" and CAN_PACK
