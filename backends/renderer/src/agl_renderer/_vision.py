"""A vision-language model's own processor, which turns an image into tokens and pixels."""

import base64
import functools
import hashlib
import io
import json
import shutil
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from PIL import Image, ImageOps

from agl import UsageError
from agl.plugin import RequestError
from agl_renderer._files import ModelFiles
from agl_renderer._location import Location

FORMAT = 1
_SETTINGS_FILE = "image_processor.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MAX_CACHED = 4096


@dataclass(frozen=True)
class Expansion:
    """What the processor writes in the place of one image."""

    text: str
    slots: int
    """How many of its tokens take the image's features."""


class Vision:
    """The processor is loaded for the first image, so a model that gets only text needs none."""

    def __init__(self, files: ModelFiles, settings: Mapping[str, Any]) -> None:
        self._files = files
        self._location = _with_processor(files)[0]
        self.comes_with_adapter = self._location != files.locations[-1]
        self.token: int = files.config.image_token_id
        self._settings = dict(settings) or _saved_settings(Path(files.adapter or files.base))
        self._expansions: OrderedDict[str, Expansion] = OrderedDict()
        self._lock = threading.RLock()
        if self._settings:
            self._check_settings()

    @staticmethod
    def supports(files: ModelFiles) -> bool:
        has_slot = getattr(files.config, "image_token_id", None) is not None
        return has_slot and bool(_with_processor(files))

    @staticmethod
    def digest_of(url: str) -> str:
        return hashlib.sha256(url.encode(errors="replace")).hexdigest()

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image, and the processor expands."""
        return str(self._processor.image_token)

    def inputs(self, url: str, before: str = "", after: str = "") -> dict[str, Any]:
        """The model's arguments, as tensors, for a prompt with this one image."""
        image = _opened(url)
        with self._lock:
            text = before + self.placeholder + after
            try:
                made = self._processor(
                    text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt"
                )
            except ValueError as error:
                size = f"{image.width} x {image.height}"
                problem = f"the model's processor refuses an image of {size} pixels: {error}"
                raise RequestError(problem, "invalid_image") from None
        return dict(made)

    def expansion(self, url: str) -> Expansion:
        key = self.digest_of(url)
        if found := self._expansions.get(key):
            return found
        with self._lock:
            if key not in self._expansions:
                ids, tokenizer = self.inputs(url)["input_ids"][0].tolist(), self._files.tokenizer
                text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                if len(self._expansions) >= _MAX_CACHED:
                    self._expansions.popitem(last=False)
                self._expansions[key] = Expansion(text, ids.count(self.token))
            return self._expansions[key]

    def save_settings(self, folder: Path) -> None:
        """Saved with the weights, so that images are later processed as they were in training."""
        if self._settings:
            text = json.dumps({"format": FORMAT, "settings": self._settings}, indent=2)
            (folder / _SETTINGS_FILE).write_text(text, encoding="utf-8")

    def save_processor(self, folder: Path) -> None:
        """For any program that loads the folder. Save the tokenizer afterwards."""
        for name in (*_PROCESSOR_FILES, "video_preprocessor_config.json"):
            if path := self._files.locations[-1].find(name):
                shutil.copyfile(path, folder / name)
        if self._settings or self.comes_with_adapter:
            self._processor.image_processor.save_pretrained(folder)
            if (path := folder / "processor_config.json").is_file():  # its copy would win
                config = json.loads(path.read_text(encoding="utf-8"))
                config.pop("image_processor", None)
                path.write_text(json.dumps(config, indent=2), encoding="utf-8")

    @functools.cached_property
    def _processor(self) -> Any:
        base = self._files.base
        try:
            kind: Any = transformers.PROCESSOR_MAPPING[type(self._files.config)]
            processor = _without_video(kind).from_pretrained(base, revision=self._files.revision)
            if self._settings or self.comes_with_adapter:
                processor.image_processor = type(processor.image_processor).from_pretrained(
                    self._location.name, revision=self._location.revision, **self._settings
                )
        except (ImportError, OSError, KeyError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            problem = f"the image processor of {base} cannot be loaded ({cause})"
            raise RequestError(problem, "unsupported_content") from None
        return processor

    def _check_settings(self) -> None:
        """Transformers would silently ignore a misspelt one."""
        try:
            known = self._processor.image_processor.valid_kwargs.__annotations__
            if unknown := self._settings.keys() - known.keys():
                names = ", ".join(sorted(known))
                raise UsageError(f"image_processor has no {min(unknown)!r}: choose from {names}")
        except RequestError as error:
            raise UsageError(str(error)) from None


def _with_processor(files: ModelFiles) -> list[Location]:
    return [each for each in files.locations if any(map(each.find, _PROCESSOR_FILES))]


def _without_video(kind: Any) -> Any:
    """A processor's video half needs torchvision, and AGL takes no video."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def _saved_settings(folder: Path) -> dict[str, Any]:
    if not (folder / _SETTINGS_FILE).is_file():
        return {}
    saved = json.loads((folder / _SETTINGS_FILE).read_text(encoding="utf-8"))
    if saved["format"] != FORMAT:
        raise UsageError(f"{folder} has format {saved['format']}: upgrade AGL")
    return saved["settings"]


def _opened(url: str) -> Image.Image:
    """Upright, and on white: dropping the alpha would hide black text on a clear ground."""
    if not url.startswith("data:image/"):
        raise RequestError(
            f"the image {url.partition('?')[0][:60]!r} is no data URL of an image: send "
            "data:image/png;base64,..., or list its host in image_hosts, or a dataset's column "
            "of paths in image_columns",
            "invalid_image",
        )
    try:
        data = io.BytesIO(base64.b64decode(url.partition(",")[2]))
        file = Image.open(data, formats=("PNG", "JPEG", "WEBP", "GIF"))
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise ValueError("it is animated")
        image = ImageOps.exif_transpose(file)
        if image.mode == "I;16":  # converting would clip it to white
            image = image.point(lambda level: level / 256)
        image = image.convert("RGBA")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError(f"an image is broken ({error})", "invalid_image") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
