"""Calls between the tests' process and the solution's, a line of JSON for each message."""

import functools
import json
import os
import threading
import types
from collections import namedtuple
from collections.abc import Callable
from typing import Any, NoReturn

from . import errors
from .handles import OPERATIONS, Handle, handle_class
from .values import Codec

# From any of these, the other end could reach this one's variables.
_INTERNALS = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)


class Channel:
    def __init__(
        self,
        descriptors: tuple[int, int],
        *,
        on_broken: Callable[[BaseException | None], NoReturn],
        refused: frozenset[str] = frozenset(),
        is_trusted: bool,
    ) -> None:
        """`is_trusted` says whether the other end may read all of this one's objects."""
        self._reader, self._writer = (
            os.fdopen(descriptors[0], "rb"),
            os.fdopen(descriptors[1], "wb"),
        )
        self._on_broken = on_broken
        self._refused = refused
        self._is_trusted = is_trusted
        self._handle_class = handle_class(refused)
        self._codec = Codec(self._encode, self._decode)
        self._exported: dict[int, Any] = {}
        self._handles: dict[int, Handle] = {}
        self._numbers: dict[int, int] = {}
        """Each handle's number, by its `id`."""
        self._lock = threading.RLock()
        self._depth = 0

    def serve(self, first: Any) -> NoReturn:
        """Exports `first` as handle 0, and answers until the other end has gone."""
        self._exported[0] = first
        while True:
            self._answer(*self._receive()[1:])

    def handle(self, number: int) -> Any:
        if number not in self._handles:
            self._handles[number] = self._handle_class(functools.partial(self._ask, number))
            self._numbers[id(self._handles[number])] = number
        return self._handles[number]

    def tell(self, text: str) -> None:
        """The other end prints it."""
        self._write(text)

    def _ask(self, number: int, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._depth += 1
            self._send("ask", number, operation, args, tuple(kwargs.items()))
            while (message := self._receive())[0] == "ask":
                self._answer(*message[1:])
            self._end_call()
        if message[0] == "return":
            return message[1]
        # It would end a `map` over the test cases, with the rest unchecked.
        is_stray = isinstance(message[1], StopIteration) and operation != "__next__"
        if is_stray and "StopIteration" in self._refused:
            raise RuntimeError("the function raised StopIteration")
        raise message[1]

    def _answer(self, number: int, operation: str, args: Any, kwargs: Any) -> None:
        self._depth += 1
        try:
            is_attribute = operation in ("__getattr__", "__setattr__")
            if is_attribute and not self._is_trusted and str.startswith(args[0], "_"):
                raise AttributeError(f"{args[0]} is private to the tests")
            result = OPERATIONS[operation](self._exported[number], *args, **dict(kwargs))
            if isinstance(result, _INTERNALS) and not self._is_trusted:
                raise AttributeError(f"a {type(result).__name__} is private to the tests")
        except BaseException as error:
            self._send("raise", error)
        else:
            self._send("return", result)
        self._end_call()

    def _end_call(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._codec.forget()

    def _send(self, *message: Any) -> None:
        try:
            self._write(self._codec.encode(message))
        except BaseException as error:
            self._on_broken(error)

    def _write(self, encoded: Any) -> None:
        self._writer.write(json.dumps(encoded).encode() + b"\n")
        self._writer.flush()

    def _receive(self) -> tuple[Any, ...]:
        """A protocol error ends the process. Raising would pass a test that expects an error."""
        try:
            while isinstance(encoded := json.loads(self._reader.readline()), str):
                print(encoded, end="")
            match message := self._codec.decode(encoded):
                case ("ask", _, _, _, _) | ("return", _) | ("raise", BaseException()):
                    return tuple(message)
        except BaseException as error:
            self._on_broken(error)
        self._on_broken(None)

    def _encode(self, value: Any) -> list[Any]:
        if id(value) in self._numbers:
            return ["yours", self._numbers[id(value)]]
        if isinstance(value, BaseException):
            return ["error", *errors.parts(value)]
        if isinstance(value, type) and issubclass(value, BaseException):
            return ["error class", *errors.class_parts(value)]
        self._exported[id(value)] = value
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return ["namedtuple", id(value), type(value).__name__, fields, *value]
        return ["coroutine" if isinstance(value, types.CoroutineType) else "mine", id(value)]

    def _decode(self, tag: str, *parts: Any) -> Any:
        builders: dict[str, Callable[..., Any]] = {
            "yours": self._exported.__getitem__,
            "mine": self.handle,
            "coroutine": self._coroutine,
            "namedtuple": self._named_tuple,
            "error": functools.partial(errors.build, self._refused),
            "error class": errors.build_class,
        }
        return builders[tag](*parts)

    async def _coroutine(self, number: int) -> Any:
        return self._ask(number, "await")

    def _named_tuple(self, number: int, name: str, fields: Any, *items: Any) -> Any:
        """It compares as a tuple, and leaves its own methods to the original."""
        fields = ["_" if field in self._refused else field for field in fields]
        kind: Any = namedtuple(name, fields, rename=True)
        kind.__getattr__ = lambda _, attribute: getattr(self.handle(number), attribute)
        return kind(*items)
