"""A handle is a proxy for an object in the other process. It forwards every operation."""

import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_ARITHMETIC += ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "contains")


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda target, other: operation(other, target)


def _wait_for(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


_BINARY = {f"__{name}__": getattr(operator, f"__{name}__") for name in _ARITHMETIC + _COMPARISONS}
_BINARY |= {f"__r{name}__": _reflected(_BINARY[f"__{name}__"]) for name in _ARITHMETIC}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "__call__": operator.call,
    "__getattr__": getattr,
    "__setattr__": setattr,
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__delitem__": operator.delitem,
    "__iter__": iter,
    "__next__": next,
    "__len__": len,
    "__bool__": bool,
    "__str__": str,
    "__repr__": repr,
    "__neg__": operator.neg,
    "__abs__": abs,
    "__eq__": operator.eq,
    "__hash__": hash,
    "__instancecheck__": _reflected(isinstance),
    "__enter__": lambda target: target.__enter__(),
    "__exit__": lambda target, kind, error: target.__exit__(kind, error, None),
    "await": _wait_for,
    **_BINARY,
}
_PREDICATES = ["startswith", "endswith"]
_PREDICATES += [name for kind in (str, set, float) for name in dir(kind) if name.startswith("is")]
SPOOFABLE = frozenset([*_BINARY, *_PREDICATES])
"""With one of these, an object could tell a test that it is right: `abs(f(1) - 2) < 0.1`."""


class Handle:
    __slots__ = ("_ask",)

    def __init__(self, ask: Callable[..., Any]) -> None:
        object.__setattr__(self, "_ask", ask)

    def __exit__(self, kind: Any, error: Any, _: Any) -> bool:
        return bool(self._ask("__exit__", kind, error)) and not isinstance(error, AssertionError)


def handle_class(refused: frozenset[str]) -> type[Handle]:
    """Its handles pass on every operation, and every attribute, but those that are refused."""

    def passing_on(name: str) -> Callable[..., Any]:
        return lambda handle, /, *args, **kwargs: handle._ask(name, *args, **kwargs)

    def attribute(handle: Handle, name: str) -> Any:
        if name in refused:
            raise AttributeError(f"the result is no built-in value, and so has no {name}")
        return handle._ask("__getattr__", name)

    methods = {name: passing_on(name) for name in OPERATIONS.keys() - refused - {"__exit__"}}
    return type("Handle", (Handle,), methods | {"__getattr__": attribute, "__slots__": ()})
