"""The structures of kernels.h and decoder.cpp. They hold addresses, and keep no tensor alive."""

import ctypes
from typing import Any

TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_long, "d": ctypes.c_double}


def _fields(names: str, kinds: str) -> list[tuple[str, Any]]:
    return [(name, TYPES[kind]) for name, kind in zip(names.split(), kinds, strict=True)]


class Linear(ctypes.Structure):
    _fields_ = _fields("depth columns weights bias downs ranks ups rank offsets", "iipppipip")


class Step(ctypes.Structure):
    _fields_ = _fields(
        "queries query_count write_count blocks block_queries columns visible positions capacity",
        "piiiiippi",
    )


class Norm(ctypes.Structure):
    _fields_ = _fields("weight epsilon", "pd")


class DecoderLayer(ctypes.Structure):
    _fields_ = (
        *((name, Linear) for name in ("qkv", "out", "up", "down")),
        *((name, Norm) for name in ("input_norm", "mlp_norm", "query_norm", "key_norm")),
        *_fields("heads key_heads width window scale residual_scale", "iiiidd"),
    )
