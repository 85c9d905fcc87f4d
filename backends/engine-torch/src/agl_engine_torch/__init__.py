"""The embedded engine, and the devices that need nothing but torch."""

from agl.plugin import hookimpl


@hookimpl
def agl_engines() -> dict[str, str]:
    return {"torch": "agl_engine_torch._engine:TorchEngine"}


@hookimpl
def agl_devices() -> dict[str, str]:
    return {"cpu": "agl_engine_torch._cpu:CPU", "mps": "agl_engine_torch._mps:MPS"}
