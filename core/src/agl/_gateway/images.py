"""Checks a call's images against the run's limits, and gives each the one form that is stored."""

import asyncio
import base64
import dataclasses
import hashlib
import io
import re
from typing import Any

import aiohttp
from yarl import URL

from agl._contracts.bit_depth import is_high_depth, to_8_bits
from agl._contracts.chat import ChatRequest, Message
from agl._contracts.errors import RequestError, describe
from agl._contracts.images import SCHEME, image_urls, shared_url, url_of
from agl._gateway.options import CallOptions

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Some providers take documents and films in an image's place. Other engines refuse them.
_OTHER_MEDIA = ("data:application/pdf", "data:video/", "data:audio/")
_ADDRESS = re.compile(r"[a-zA-Z][\w+.-]{0,20}://")
_FETCH_SECONDS = 30
_MOST_REMEMBERED = 10_000


class ImageValidator:
    def __init__(self, options: CallOptions) -> None:
        self._options = options
        self._valid_kinds: dict[bytes, str] = {}
        """The format of each valid image, by hash, so that later turns need not decode it again."""

    async def validate(self, request: ChatRequest) -> ChatRequest:
        """A URL on a host that is not allowed is left for the engine to pass on or to refuse."""
        if not (urls := image_urls(request.messages)):
            return request
        if len(urls) > (most := self._options.max_images):
            message = f"the call holds {len(urls)} images, and the limit is {most} (max_images)"
            raise RequestError(message, "too_many_images")
        checked: dict[str, str] = {}
        for number, url in enumerate(urls, 1):
            try:
                checked[url] = checked.get(url) or await self._validate(url)
            except RequestError as error:
                raise RequestError(f"image {number} of the call {error}", error.code) from None
        messages = [_with_urls(message, checked) for message in request.messages]
        return dataclasses.replace(request, messages=messages)

    async def _validate(self, url: str) -> str:
        if url.startswith(SCHEME):
            raise _invalid("refers to a stored image: send the image itself, as a data URL")
        if url.startswith(_OTHER_MEDIA):
            return url
        if not _ADDRESS.match(url):
            return await asyncio.to_thread(lambda: self._data_url(self._bytes_of(url)))
        if address := self._allowed(url):
            return await asyncio.to_thread(self._data_url, await self._fetch(address))
        return url

    def _allowed(self, url: str) -> URL | None:
        try:
            address = URL(url)
            names = {address.host, f"{address.host}:{address.port}"}
        except ValueError:
            raise _invalid("has a URL that is not valid") from None
        listed = names & {host.lower() for host in self._options.image_hosts}
        return address if listed and address.scheme in ("http", "https") else None

    async def _fetch(self, address: URL) -> bytes:
        """A redirect could lead to any host, and so is not followed."""
        data, timeout = bytearray(), aiohttp.ClientTimeout(total=_FETCH_SECONDS)
        try:
            async with aiohttp.request(
                "GET", address, allow_redirects=False, timeout=timeout
            ) as response:
                if response.status != 200:
                    raise _invalid(f"cannot be fetched: {address.host} said {response.status}")
                async for chunk in response.content.iter_any():
                    data += chunk
                    self._check_size(len(data))
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"cannot be fetched from {address.host} ({type(error).__name__})"
            raise _invalid(problem) from None
        return bytes(data)

    def _bytes_of(self, url: str) -> bytes:
        text = "".join((url.partition(",")[2] if url.startswith("data:") else url).split())
        self._check_size(len(text.rstrip("=")) * 3 // 4)
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            raise _invalid(
                "is not valid base64: send the file's bytes as data:image/png;base64,..."
            ) from None

    def _check_size(self, size: int) -> None:
        if size > (most := self._options.max_image_bytes):
            raise RequestError(f"has over {most:,} bytes (max_image_bytes)", "image_too_large")

    def _data_url(self, data: bytes) -> str:
        digest = hashlib.sha256(data).digest()
        if kind := self._valid_kinds.get(digest):
            return shared_url(data, kind)
        if len(self._valid_kinds) >= _MOST_REMEMBERED:
            self._valid_kinds.clear()
        checked, kind = self._decode(data)
        if checked is data:
            self._valid_kinds[digest] = kind
        return shared_url(checked, kind)

    def _decode(self, data: bytes) -> tuple[bytes, str]:
        """The file that the engine gets, and its kind. Its size is read from its header first."""
        from PIL import Image, UnidentifiedImageError

        limit = f"and the limit is {self._options.max_image_pixels:,} (max_image_pixels)"
        try:
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                if image.width * image.height > self._options.max_image_pixels:
                    message = f"has {image.width} x {image.height} pixels, {limit}"
                    raise RequestError(message, "image_too_large")
                if image.format == "MPO":  # a camera's JPEG, with a preview as a second frame
                    image.format = "JPEG"
                elif getattr(image, "is_animated", False):
                    raise _invalid("is animated: send the frames that the model should see")
                image.load()
                if is_high_depth(image):  # a server that converts it to RGB would see only white
                    to_8_bits(image).save(file := io.BytesIO(), "PNG", exif=image.getexif())
                    return file.getvalue(), "png"
                return data, str(image.format).lower()
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise RequestError(f"has too many pixels, {limit}", "image_too_large") from None
        except UnidentifiedImageError:
            raise _invalid("is not a PNG, JPEG, WebP or GIF file") from None
        except Exception as error:  # Pillow's decoders raise many kinds
            raise _invalid(f"is broken ({describe(error)})") from None


def _invalid(problem: str) -> RequestError:
    return RequestError(problem, "invalid_image")


def _with_urls(message: Message, urls: dict[str, str]) -> Message:
    def changed(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") != "image_url":
            return part
        rest = part["image_url"] if isinstance(part["image_url"], dict) else {}
        return part | {"image_url": rest | {"url": urls[url_of(part)]}}

    content = message.get("content")
    return message | {"content": [*map(changed, content)]} if isinstance(content, list) else message
