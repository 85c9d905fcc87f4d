"""Finds plugins. A hook maps names to "module:Class", which is imported only when chosen."""

import functools
import pkgutil

# Before any plugin: conda's sqlite3 cannot load after pip's torch loads the system's libstdc++.
import sqlite3  # noqa: F401  # pyright: ignore[reportUnusedImport]
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from agl._contracts.device import Device
from agl._contracts.errors import UsageError, describe, suggest
from agl._contracts.installing import PACKAGES, install_command
from agl._contracts.loading import load_function

KINDS = ("adapter", "store", "engine", "device", "algorithm", "executor", "chat_format")
KINDS += ("environment", "reward", "logger", "command", "workspace")
# As with pytest's own plugins, these need no entry point.
_BUILT_IN = ("agl_server", "agl_dashboard", "agl_rewards", "agl_loggers")

hookimpl = pluggy.HookimplMarker("agl")
_hookspec = pluggy.HookspecMarker("agl")


class _Hooks:
    @_hookspec
    def agl_adapters(self) -> dict[str, str] | None:
        """Adapters by framework."""

    @_hookspec
    def agl_stores(self) -> dict[str, str] | None:
        """Stores by URL scheme."""

    @_hookspec
    def agl_engines(self) -> dict[str, str] | None:
        """Engines by name."""

    @_hookspec
    def agl_devices(self) -> dict[str, str] | None:
        """Devices by name."""

    @_hookspec
    def agl_algorithms(self) -> dict[str, str] | None:
        """Algorithms by name."""

    @_hookspec
    def agl_executors(self) -> dict[str, str] | None:
        """Executors by name."""

    @_hookspec
    def agl_chat_formats(self) -> dict[str, str] | None:
        """How a family of models writes tool calls and thinking, by family."""

    @_hookspec
    def agl_environments(self) -> dict[str, str] | None:
        """Environments by the KIND of `--env KIND:NAME`."""

    @_hookspec
    def agl_rewards(self) -> dict[str, str] | None:
        """Parts of a reward, by the name that `use` gives."""

    @_hookspec
    def agl_loggers(self) -> dict[str, str] | None:
        """Loggers by name."""

    @_hookspec
    def agl_commands(self) -> dict[str, str] | None:
        """Subcommands of `agl` by name."""

    @_hookspec
    def agl_workspaces(self) -> dict[str, str] | None:
        """Places for a `--command` to work in, by name."""


@dataclass(frozen=True)
class Registry:
    targets: dict[str, dict[str, str]]
    broken: dict[str, str]


@functools.cache
def registry() -> Registry:
    manager = pluggy.PluginManager("agl")
    manager.add_hookspecs(_Hooks)
    found = Registry({kind: {} for kind in KINDS}, {})
    # One at a time, so that a broken plugin takes no other with it.
    for entry in (
        *(EntryPoint(name, name, "agl") for name in _BUILT_IN),
        *entry_points(group="agl"),
    ):
        try:
            manager.register(plugin := entry.load(), entry.name)
            _check_hooks(manager, plugin)
        except Exception as error:
            found.broken[entry.name] = describe(error)
    for kind, targets in found.targets.items():
        for hook in getattr(manager.hook, f"agl_{kind}s").get_hookimpls():
            try:
                for name, target in (hook.function() or {}).items():
                    if targets.setdefault(name, target) != target:
                        raise ValueError(f"the {kind} name {name!r} is taken by {targets[name]}")
            except Exception as error:
                found.broken[hook.plugin_name] = describe(error)
    return found


def _check_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    known = [name for name in vars(_Hooks) if name.startswith("agl_")]
    hooks = manager.get_hookcallers(plugin) or []
    for hook in hooks:
        if not (hook.has_spec() or all(each.optionalhook for each in hook.get_hookimpls())):
            raise ValueError(f"there is no hook {hook.name!r}: {suggest(hook.name, known)}")
    if unmarked := set(known).intersection(dir(plugin)) - {hook.name for hook in hooks}:
        raise ValueError(f"{min(unmarked)} lacks the decorator @agl.plugin.hookimpl")


def plugin_names(kind: str) -> list[str]:
    return sorted(registry().targets[kind])


def missing_package(kind: str, name: str) -> str | None:
    """The package of ours that would bring this plugin, if it is not installed."""
    return None if name in registry().targets[kind] else PACKAGES.get((kind, name), [None])[-1]


def load_plugin(kind: str, name: str) -> Any:
    """The class that a plugin announced under this name, or the one at "file.py:Class"."""
    targets = registry().targets[kind]
    if name not in targets and ":" not in name:
        package = missing_package(kind, name)
        fix = (
            f"install {package} with: {install_command(*PACKAGES[kind, name])}"
            if package
            else suggest(name, targets)
        )
        raise UsageError(f"unknown {kind} {name!r}: {fix}")
    if name.rpartition(":")[0].endswith(".py"):
        return load_function(name)
    try:
        return pkgutil.resolve_name(targets.get(name, name))
    except Exception as error:
        raise UsageError(f"the {kind} {name!r} fails to import ({describe(error)})") from error


def find_device(name: str) -> Device:
    """The named device, or for "auto" the best one that is available."""
    if name != "auto":
        device: Device = load_plugin("device", name)()
        if missing := device.missing():
            raise UsageError(f"device {name!r} is not available: {missing}")
        return device
    available = []
    for candidate in registry().targets["device"]:
        try:
            available.append(find_device(candidate))
        except UsageError:
            continue
    if not available:
        fix = install_command(*PACKAGES["engine", "torch"])
        raise UsageError(f"no device is available. The torch engine brings 'cpu': {fix}")
    return max(available, key=lambda device: device.priority)
