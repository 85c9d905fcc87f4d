"""Finds what a user names as file.py:name or module:name."""

import ast
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from agl._contracts.errors import UsageError, describe, suggest


def load_function(target: str | Callable[..., Any]) -> Callable[..., Any]:
    """Resolve `file.py:function` or `module:function`."""
    if not isinstance(target, str):
        return target
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError(f"{target}: name a function, as file.py:function or module:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise UsageError(f"{source}: no such file")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f.lineno for f in frames if f.filename == os.path.realpath(source)]
        where = f"{source} line {lines[-1]}" if lines else source
        raise UsageError(f"{where}: fails to import ({describe(error)})") from error
    if not callable(function := getattr(module, name, None)):
        functions = (
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) or inspect.isclass(value)
        )
        raise UsageError(f"{source} has no function {name!r}: {suggest(name, functions)}")
    return function


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    # As `python file.py` and `python -m` would see them: its own folder, then the current one.
    sys.path[:0] = [str(path.parent), os.getcwd()]
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    if depth := max((n.level for n in nodes if isinstance(n, ast.ImportFrom)), default=0):
        # Relative imports need its package, which may be one with no __init__.py.
        root = path.parents[depth]
        while (root / "__init__.py").is_file():
            root = root.parent
        sys.path.insert(0, str(root))
        parts = path.relative_to(root).with_suffix("").parts
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        if module.__file__ != str(path):
            raise ImportError(f"another package is named {parts[0]!r}: rename this one")
        return module
    name = path.stem
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name = f"agl_agent_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
