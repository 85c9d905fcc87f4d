"""The embedded engine, and the devices that need nothing but torch."""

import logging

from agl.plugin import hookimpl

# PEFT imports bitsandbytes in every run, and that warns of an optional kernel that we never use.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in record.getMessage()
)


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"torch": "agl_engine_torch._engine:TorchEngine"}


@hookimpl
def agl_devices() -> dict[str, str]:
    return {"cpu": "agl_engine_torch._cpu:CPU", "mps": "agl_engine_torch._mps:MPS"}
