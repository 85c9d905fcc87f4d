"""NVIDIA GPUs."""

from agl.plugin import hookimpl


@hookimpl
def agl_devices() -> dict[str, str]:
    return {"cuda": "agl_device_cuda._cuda:CUDA"}
