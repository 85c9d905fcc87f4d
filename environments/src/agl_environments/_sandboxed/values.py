"""Values as JSON, with their exact types. Decoding builds only the types that are listed here."""

import datetime
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any

_Parts = Callable[[Any], Any]


def _fields(*names: str) -> _Parts:
    return lambda value: [getattr(value, name) for name in names]


_DAY, _CLOCK = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
# For each type: the parts of a value, and how to build it from them if its constructor does not.
_IMMUTABLE: dict[type, tuple[_Parts, Callable[..., Any] | None]] = {
    int: (lambda value: [hex(value)], lambda digits: int(digits, 16)),
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    complex: (_fields("real", "imag"), None),
    tuple: (list, lambda *items: items),
    frozenset: (list, lambda *items: frozenset(items)),
    range: (_fields("start", "stop", "step"), None),
    slice: (_fields("start", "stop", "step"), None),
    type(...): (_fields(), None),
    type({}.keys()): (list, lambda *keys: dict.fromkeys(keys).keys()),
    type({}.values()): (list, lambda *values: dict(enumerate(values)).values()),
    type({}.items()): (list, lambda *items: dict(items).items()),
    Decimal: (lambda value: [str(value)], None),
    Fraction: (_fields("numerator", "denominator"), None),
    datetime.date: (_fields(*_DAY), None),
    datetime.time: (_fields(*_CLOCK), None),
    datetime.datetime: (_fields(*_DAY, *_CLOCK), None),
    datetime.timedelta: (_fields("days", "seconds", "microseconds"), None),
    datetime.timezone: (lambda zone: [zone.utcoffset(None)], None),
}
# For each container: the arguments that make an empty one.
_MUTABLE: dict[type, _Parts] = {
    **dict.fromkeys((list, dict, set, bytearray, Counter, OrderedDict), _fields()),
    defaultdict: _fields("default_factory"),
    deque: lambda value: [(), value.maxlen],
}
_AS_THEY_ARE = (type(None), bool, float, str)
_TYPES = {kind.__name__: kind for kind in (*_AS_THEY_ARE, *_IMMUTABLE, *_MUTABLE, object)}


class Codec:
    """One end of a channel. `encode_other` and `decode_other` take whatever is not a value.

    A container that has crossed is one object at both ends until `forget`: each message carries
    those that changed. So a function may sort its argument in place, or return it.
    """

    def __init__(self, encode_other: _Parts, decode_other: Callable[..., Any]) -> None:
        self._encode_other = encode_other
        self._decode_other = decode_other
        self.forget()

    def forget(self) -> None:
        self._containers: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._agreed: dict[int, list[Any]] = {}
        """What both ends know each container to hold."""
        self._new: list[Any] = []

    def encode(self, value: Any) -> list[Any]:
        encoded, changed = self._encode(value), []
        for number, container in enumerate(self._containers):  # which grows meanwhile
            items, agreed = _items(container), self._agreed.get(number, [])
            if len(items) != len(agreed) or any(map(operator.is_not, items, agreed)):
                self._agreed[number] = items
                changed.append([number, list(map(self._encode, items))])
        new, self._new = self._new, []
        return [new, changed, encoded]

    def decode(self, message: list[Any]) -> Any:
        new, changed, encoded = message
        for name, *arguments in new:
            if _TYPES[name] not in _MUTABLE:
                raise TypeError(f"{name} is no container")
            self._share(_TYPES[name](*map(self._decode, arguments)))
        for number, items in changed:
            _refill(self._containers[number], list(map(self._decode, items)))
            self._agreed[number] = _items(self._containers[number])
        return self._decode(encoded)

    def _share(self, container: Any) -> None:
        self._numbers[id(container)] = len(self._containers)
        self._containers.append(container)

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and value.bit_length() < 64):
            return value
        if kind in _MUTABLE:
            if id(value) not in self._numbers:
                self._new.append([kind.__name__, *map(self._encode, _MUTABLE[kind](value))])
                self._share(value)
            return ["container", self._numbers[id(value)]]
        if kind is type and _TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        if kind in _IMMUTABLE:
            tag, parts = kind.__name__, _IMMUTABLE[kind][0](value)
        else:
            tag, parts = "other", self._encode_other(value)
        return [tag, *map(self._encode, parts)]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) is not list:
            return encoded
        tag, parts = encoded[0], list(map(self._decode, encoded[1:]))
        if tag == "container":
            return self._containers[parts[0]]
        if tag == "type":
            return _TYPES[parts[0]]
        if tag == "other":
            return self._decode_other(*parts)
        return (_IMMUTABLE[_TYPES[tag]][1] or _TYPES[tag])(*parts)


def _items(container: Any) -> list[Any]:
    return list(
        chain.from_iterable(container.items()) if isinstance(container, dict) else container
    )


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items[::2], items[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
