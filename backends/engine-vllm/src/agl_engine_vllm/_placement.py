"""Which device each server of our own gets."""

from agl import UsageError
from agl.plugin import find_device


def place(device: str, wanted: list[int]) -> dict[int, dict[str, str]]:
    """Each server's device, and its environment variables."""
    if not wanted:
        return {0: {}}
    kind = find_device(device)
    if not (environments := getattr(kind, "environments", None)):
        raise UsageError(f"sampler_devices needs GPUs or NPUs, and not the {type(kind).__name__}")
    visible = environments()
    if max(wanted) >= len(visible) or len(set(wanted)) < len(wanted):
        raise UsageError(
            f"sampler_devices is {wanted}: name each device once, from 0 to {len(visible) - 1}, "
            "or leave it out to share the learner's"
        )
    return {index: visible[index] for index in wanted}
