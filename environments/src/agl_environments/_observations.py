"""Turns an observation into a message's content: text, and a part for each image in it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from agl.plugin import png_url

Part = dict[str, Any]

_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/]+={0,2}")
# An array with a shorter side is a board or a table. Only bytes in colour are a sure sign.
_SHORTEST_COLOUR_SIDE, _SHORTEST_SIDE = 8, 32


def content_of(observation: Any) -> str | list[Part]:
    if isinstance(observation, list | tuple) and observation and all(map(_is_part, observation)):
        return list(observation)
    images: list[Part] = []
    plain = _with_labels(observation, images)
    text = plain if isinstance(plain, str) else json.dumps(plain, default=str)
    if not images:
        return text
    return images if text == _label(1) else [{"type": "text", "text": text}, *images]


def _with_labels(value: Any, images: list[Part]) -> Any:
    """As plain data, in which a label stands for each image that is added to `images`."""

    def add(image: str | Part) -> str:
        is_url = isinstance(image, str)
        images.append({"type": "image_url", "image_url": {"url": image}} if is_url else image)
        return _label(len(images))

    if _is_part(value):
        return value["text"] if value["type"] == "text" else add(value)
    if isinstance(value, str):
        return _DATA_URL.sub(lambda found: add(found[0]), value)
    if isinstance(value, Mapping):
        return {key: _with_labels(each, images) for key, each in value.items()}
    if image := value if hasattr(value, "getbands") else _picture_in(value):
        return add(png_url(image))
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 2:  # a stack of frames
        return [_with_labels(each, images) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _label(number: int) -> str:
    return f"[image {number}]"


def _is_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return (
        isinstance(kind, str)
        and kind in ("text", "image_url")
        and len(value) == 2
        and kind in value
    )


def _picture_in(value: Any) -> Any:
    """A Pillow image, if it is an array of pixels."""
    if getattr(value, "ndim", 0) not in (2, 3) or not hasattr(value, "__array__"):
        return None
    from PIL import Image

    pixels = value.__array__()
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and pixels.shape[0] in (1, 3):
        pixels = pixels.transpose(1, 2, 0)  # torch puts the channels first
    height, width, channels = (*pixels.shape, 1)[:3]
    is_colour = pixels.dtype.name == "uint8" and channels > 1
    shortest = _SHORTEST_COLOUR_SIDE if is_colour else _SHORTEST_SIDE
    if channels not in (1, 3, 4) or min(height, width) < shortest:
        return None
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = (pixels * 255).round().astype("uint8")
    return Image.fromarray(pixels.squeeze()) if pixels.dtype.name == "uint8" else None
