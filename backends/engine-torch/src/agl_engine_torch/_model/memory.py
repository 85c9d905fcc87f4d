"""Estimates what a token costs in memory, recognises running out of it, and gives it back."""

import ctypes
import sys
from typing import Any

import torch


def kv_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    total = 0
    for layer in _layers(config):
        heads = getattr(layer, "num_attention_heads", None) or 1
        key_heads = getattr(layer, "num_key_value_heads", None) or heads
        width = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
        total += 2 * key_heads * (width or layer.hidden_size // heads) * dtype.itemsize
    return total


def activation_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    total = 0
    for layer in _layers(config):
        inner = getattr(layer, "intermediate_size", None) or 4 * layer.hidden_size
        inner = max(inner) if isinstance(inner, list) else inner
        if experts := getattr(layer, "num_experts_per_tok", None):
            inner = experts * (getattr(layer, "moe_intermediate_size", None) or inner)
        total += 8 * layer.hidden_size * 4 + 4 * inner * dtype.itemsize
    return total


def _layers(config: Any) -> list[Any]:
    return getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


def release_memory() -> None:
    """Sampling and training allocate different sizes, so glibc would hoard what both free."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
