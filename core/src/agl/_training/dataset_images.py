"""Turns a dataset's images into data URLs, which an agent can send as they are."""

import io
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import Field

from agl._contracts.images import data_url
from agl._contracts.options import Options

_KINDS = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "WEBP": "webp", "GIF": "gif"}
_CONVERTED = ("BMP", "TIFF")


class DatasetOptions(Options):
    image_columns: list[str] = Field(
        default=[],
        description="Columns that hold paths of images, from the dataset's folder. The agent "
        "gets data URLs in their place.",
    )


def embedded(value: Any) -> str | None:
    """Of a file's bytes, Hugging Face's {bytes, path} or a Pillow image. None for anything else."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        value = value["bytes"]
    if isinstance(value, bytes):
        try:
            return _url_of(value)
        except ValueError:
            raise TypeError("it holds bytes that are no image") from None
    return _as_png(value) if hasattr(value, "getbands") else None


def read_paths(value: Any, folder: Path) -> Any:
    """In a path, a list of them, or messages in OpenAI's format. Raises ValueError."""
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
            return _as_png(im)
    except (OSError, Image.DecompressionBombError):
        raise ValueError("not a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None


def _as_png(image: Any) -> str:
    file = io.BytesIO()
    kept = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (image if kept else image.convert("RGB")).save(file, "PNG", exif=image.getexif())
    return data_url(file.getvalue(), "png")
