"""Grey images of 16 or 32 bits. Pillow's own conversion clips them at 255, to one flat shade."""

import math
from array import array
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

# The values that may stand for white, in each of Pillow's modes.
_WHITES = {"I": (255, 65535), "F": (1, 255, 65535)}
FEWEST_SHADES = 64


def is_high_depth(image: "Image") -> bool:
    return image.mode in _WHITES or image.mode.startswith("I;16")


def to_8_bits(image: "Image") -> "Image":
    """Scales 0..white to 0..255. If that leaves under 64 shades, scales min..max instead.

    Raises ValueError.
    """
    values = image.convert("F")
    if not math.isfinite(sum(array("f", values.tobytes()))):
        raise ValueError("it has pixels that are NaN or infinite: give them a value")
    low, high = values.getextrema()
    assert isinstance(low, float) and isinstance(high, float)
    white = next((w for w in _WHITES.get(image.mode, [65535]) if low >= 0 and high <= w), None)
    if white and (low == high or 255 * (high - low) / white >= FEWEST_SHADES):
        low, high = 0, white
    scale = 255 / ((high - low) or 1)
    return values.point(lambda value: (value - low) * scale + 0.5).convert("L")
