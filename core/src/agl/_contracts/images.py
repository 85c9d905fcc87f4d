"""An image is stored once: tasks and spans hold `agl-image:SHA256.png` in place of its data URL."""

import base64
import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from agl._contracts.chat import Message
from agl._contracts.store import RunnerStore, StoreReader
from agl._contracts.trajectories import Span

SCHEME = "agl-image:"
_KINDS = "png|jpeg|webp|gif"
_INLINE = re.compile(rf"data:image/({_KINDS});base64,([A-Za-z0-9+/]+={{0,2}})")
REFERENCE = re.compile(rf"{SCHEME}([0-9a-f]{{64}})\.({_KINDS})")
MAX_STORED_BYTES = 15 * 2**20  # MongoDB's documents hold 16 MB


class _Shared(str):
    """A data URL that its readers share. A plain str cannot be weakly referenced."""


_in_memory: WeakValueDictionary[str, _Shared] = WeakValueDictionary()


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def shared_url(data: bytes, kind: str) -> str:
    """The image's data URL. This process holds one copy, however many calls repeat it."""
    reference = f"{SCHEME}{hashlib.sha256(data).hexdigest()}.{kind}"
    url = _in_memory[reference] = _in_memory.get(reference) or _Shared(data_url(data, kind))
    return url


def image_urls(messages: Sequence[Message]) -> list[str]:
    return [
        url_of(part)
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if part.get("type") == "image_url"
    ]


def url_of(part: dict[str, Any]) -> str:
    """The URL of an `image_url` part, or "" if it has none."""
    given = part.get("image_url")
    url = given.get("url") if isinstance(given, dict) else given
    return url if isinstance(url, str) else ""


async def store_images(store: RunnerStore, value: Any) -> Any:
    """Store the images in a JSON value, and return it with references to them."""
    references: dict[str, str] = {}
    for url, kind, text in _matches(_INLINE, value):
        with contextlib.suppress(ValueError):
            data = base64.b64decode(text)
            if len(data) <= MAX_STORED_BYTES and data_url(data, kind) == url:
                digest = hashlib.sha256(data).hexdigest()
                await store.put_image(digest, data)
                references[url] = f"{SCHEME}{digest}.{kind}"
    return _replaced(_INLINE, value, references)


async def load_images(store: StoreReader, value: Any, *, shared: bool = True) -> Any:
    """Undoes `store_images`. Text that only looks like a reference stays as it is."""
    urls: dict[str, str] = {}
    for reference, digest, kind in _matches(REFERENCE, value):
        with contextlib.suppress(KeyError):
            url = _in_memory.get(reference) or _Shared(data_url(await store.image(digest), kind))
            _in_memory[reference] = url
            urls[reference] = url if shared else str(url)
    return _replaced(REFERENCE, value, urls)


async def store_span_images(store: RunnerStore, spans: Sequence[Span]) -> list[Span]:
    return [await _converted(store_images, store, span) for span in spans]


async def load_span_images(store: StoreReader, spans: Sequence[Span]) -> list[Span]:
    return [await _converted(load_images, store, span) for span in spans]


async def _converted(convert: Callable[[Any, Any], Any], store: Any, span: Span) -> Span:
    """Of a model call, only the messages are searched: the rest is mostly token ids."""
    old = span.attributes
    part = {"messages": old["messages"]} if span.kind == "model" and "messages" in old else old
    new = await convert(store, part)
    return span if new is part else dataclasses.replace(span, attributes=old | new)


def length_without_images(text: str) -> int:
    """Roughly the text's length after `store_images`."""
    return len(text if len(text) > MAX_STORED_BYTES else _INLINE.sub("", text))


def references_in(value: Any) -> set[tuple[str, ...]]:
    """Each reference, with its digest and its kind."""
    return _matches(REFERENCE, value)


def _matches(pattern: re.Pattern[str], value: Any) -> set[tuple[str, ...]]:
    texts, waiting = set(), [value]
    while waiting:
        if isinstance(each := waiting.pop(), str):
            texts.add(each)
        elif isinstance(each, list | dict):
            waiting += each.values() if isinstance(each, dict) else each
    return {(found[0], *found.groups()) for text in texts for found in pattern.finditer(text)}


def _replaced(pattern: re.Pattern[str], value: Any, new: dict[str, str]) -> Any:
    if not new:
        return value
    if isinstance(value, str):
        return new.get(value) or pattern.sub(lambda found: new.get(found[0], found[0]), value)
    if isinstance(value, list):
        return [_replaced(pattern, each, new) for each in value]
    if isinstance(value, dict):
        return {key: _replaced(pattern, each, new) for key, each in value.items()}
    return value
