"""Lets this checkout's engine import on a machine that has only torch and transformers.

Importing it puts our packages on the path. Where one of them imports a library that is absent, it
gets a stand-in for the little that sampling and training use. No other code sees one.
"""

import builtins
import importlib
import os
import sqlite3  # noqa: F401  # conda's cannot load after pip's torch
import sys
import tempfile
import tomllib
import types
from importlib import metadata
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ["core", "conformance", "backends/renderer", "backends/engine-torch"]
_PACKAGES += ["backends/device-cuda", "backends/device-ascend"]

stood_in: set[str] = set()
"""The libraries that were absent."""


class _Unused(type):
    """A class that can be named, derived from and built, and whose attributes are more of it."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _unused(name)


def _unused(name: str) -> Any:
    methods = {"__init__": lambda *_, **__: None, "__call__": lambda _, function: function}
    methods["__getattr__"] = lambda self, attribute: getattr(type(self), attribute)
    return _Unused(name, (), methods)


class _Settings:
    """For pydantic's BaseModel: class attributes are the defaults, and nothing is checked."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


class _Plugins:
    """For pluggy's PluginManager."""

    def __init__(self, _: str) -> None:
        self.hook = self
        self._plugins: dict[str, Any] = {}

    def add_hookspecs(self, _: Any) -> None:
        pass

    def register(self, plugin: Any, name: str) -> None:
        self._plugins[name] = plugin

    def __getattr__(self, hook: str) -> Any:
        found = [
            types.SimpleNamespace(function=getattr(plugin, hook), plugin_name=name)
            for name, plugin in self._plugins.items()
            if hasattr(plugin, hook)
        ]
        return types.SimpleNamespace(get_hookimpls=lambda: found)


def _virtual_memory() -> Any:
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return types.SimpleNamespace(available=free)


def _cpu_times(**_: Any) -> list[Any]:
    """As if no other program ran."""
    return [types.SimpleNamespace(user=0.0, system=0.0)] * (os.cpu_count() or 1)


_USED = {
    "pydantic": {"BaseModel": _Settings, "Field": lambda default=None, **_: default},
    "pluggy": {"PluginManager": _Plugins},
    "psutil": {"virtual_memory": _virtual_memory, "cpu_times": _cpu_times},
}
_import = builtins.__import__


def _import_or_stand_in(name: str, globals: Any = None, *others: Any, **named: Any) -> Any:
    try:
        return _import(name, globals, *others, **named)
    except ModuleNotFoundError:
        library = name.partition(".")[0]
        if not (globals or {}).get("__name__", "").startswith("agl") or library.startswith("agl"):
            raise
    stood_in.add(library)
    return _Unused(library, (), _USED.get(library, {}))


def _announce(package: Path, folder: Path) -> None:
    """Does what installing it would: a path, and its entry points."""
    project = tomllib.loads((package / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    if not list(metadata.distributions(name=project["name"])):
        sys.path.append(str(package / "src"))
        (record := folder / f"{project['name'].replace('-', '_')}-0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
        entries = project.get("entry-points", {}).get("agl", {})
        lines = (f"{name} = {target}\n" for name, target in entries.items())
        (record / "entry_points.txt").write_text(f"[agl]\n{''.join(lines)}")


os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_records = tempfile.TemporaryDirectory()
for _package in _PACKAGES:
    _announce(_ROOT / _package, Path(_records.name))
sys.path.append(_records.name)
importlib.invalidate_caches()
builtins.__import__ = _import_or_stand_in
