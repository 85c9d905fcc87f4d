"""Turns a dataset's images into data URLs, which an agent can send as they are."""

import io
import sys
from array import array
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import Field

from agl._contracts.bit_depth import FEWEST_SHADES, is_high_depth, to_8_bits
from agl._contracts.images import data_url
from agl._contracts.options import Options

_KINDS = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "WEBP": "webp", "GIF": "gif"}
_CONVERTED = ("BMP", "TIFF")
_BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 259, 262, 339  # TIFF's tags


class DatasetOptions(Options):
    image_columns: list[str] = Field(
        default=[],
        description="Columns that hold paths of images, from the dataset's folder. The agent "
        "gets data URLs in their place.",
    )


def embedded(value: Any) -> str | None:
    """The data URL for bytes, Hugging Face's {bytes, path} or a Pillow image. Otherwise None."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        value = value["bytes"]
    if isinstance(value, bytes):
        try:
            return _url_of(value)
        except ValueError as error:
            raise ValueError(f"its bytes cannot be read as an image: {error}") from None
    return png_url(value) if hasattr(value, "getbands") else None


def read_paths(value: Any, folder: Path) -> Any:
    """Replaces image paths by data URLs, in lists and chat messages too. Raises ValueError."""
    if isinstance(value, list):
        return [read_paths(each, folder) for each in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return read_paths(value["path"], folder)
    if isinstance(value, dict):
        inner = ["image_url", "image", "url", *["content"] * isinstance(value.get("content"), list)]
        return value | {key: read_paths(value[key], folder) for key in inner if key in value}
    if not value or str(value).startswith(("data:", "http://", "https://")):
        return value
    path = folder / Path(str(value)).expanduser()
    if not path.exists() and "\\" in str(value):
        path = folder / PureWindowsPath(str(value)).as_posix()
    try:
        return _url_of(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{str(path)[:200]}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _url_of(data: bytes) -> str:
    from PIL import Image

    try:
        with Image.open(
            io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF", *_CONVERTED)
        ) as im:
            if kind := _KINDS.get(im.format or ""):
                return data_url(data, kind)
            if getattr(im, "is_animated", False):
                raise ValueError("it has several pages: save each as an image of its own")
            return png_url(im)
    except (OSError, Image.DecompressionBombError):
        raise ValueError("not a PNG, JPEG, WebP, GIF, BMP or TIFF that Pillow can read") from None


def png_url(image: Any) -> str:
    """A Pillow image as a data URL that keeps its shades. Raises ValueError."""
    from PIL import Image

    file, exif = io.BytesIO(), image.getexif()
    if image.format == "TIFF":
        image = _corrected_tiff(image)
    if image.mode.startswith("I;16"):
        is_big = image.mode == "I;16B" or (image.mode, sys.byteorder) == ("I;16N", "big")
        order = "I;16B" if is_big else "I;16"
        image = Image.frombytes("I;16", image.size, image.tobytes(), "raw", order)
    elif is_high_depth(image):
        image = to_8_bits(image)
    elif image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image = image.convert("RGB")
    image.save(file, "PNG", exif=exif)
    return data_url(file.getvalue(), "png")


def _corrected_tiff(image: Any) -> Any:
    """Corrects or refuses the TIFFs of high bit depth that Pillow misreads."""
    from PIL import Image

    tags = image.tag_v2
    is_unsigned = tags.get(_SAMPLE_FORMAT, [1])[0] == 1
    if max(tags.get(_BITS, [1])) <= 8:
        if not is_unsigned:
            raise ValueError("it has 8 signed bits: save it unsigned")
        return image
    if tags.get(_PHOTOMETRIC) == 0:
        raise ValueError("it has over 8 bits, with 0 for white: save it with 0 for black")
    if not is_unsigned and tags.prefix == b"MM" and tags.get(_COMPRESSION, 1) != 1:
        raise ValueError("its signed values are big-endian and compressed: save it uncompressed")
    if image.mode == "I" and is_unsigned:  # read as if it were signed
        values = array("f", array("I", image.tobytes()))
        return Image.frombytes("F", image.size, values.tobytes())
    if not is_high_depth(image) and max(high for _, high in image.getextrema()[:3]) < FEWEST_SHADES:
        raise ValueError("only the top 8 bits of its colours can be read, and are dark: rescale it")
    return image
