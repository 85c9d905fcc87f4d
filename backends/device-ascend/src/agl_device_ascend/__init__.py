"""Huawei's Ascend NPUs."""

from agl.plugin import hookimpl


@hookimpl
def agl_devices() -> dict[str, str]:
    return {"ascend": "agl_device_ascend._ascend:Ascend"}
