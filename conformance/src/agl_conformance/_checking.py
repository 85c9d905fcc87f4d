"""Finds a plugin's suite, and runs its rules."""

import asyncio
import contextlib
import dataclasses
import importlib
import inspect
import io
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from agl import UsageError
from agl.plugin import load_plugin
from agl_conformance._rules import Broken, NotApplicable, Rule, Subject
from agl_conformance._servers import offline

KINDS = ("adapter", "store", "engine", "sampler", "learner", "device", "algorithm", "executor")
KINDS += ("environment", "workspace")
_RULE_SECONDS = 240


@dataclass(frozen=True)
class Result:
    rule: str
    promise: str
    status: Literal["passed", "failed", "unsupported"]
    detail: str = ""
    fix: str = ""


class AbsentHardware(UsageError):
    """A device cannot be checked on a machine that lacks it."""


def rules_of(kind: str) -> list[Rule]:
    if kind not in KINDS:
        raise UsageError(f"unknown kind {kind!r}: choose from {', '.join(KINDS)}")
    return importlib.import_module(f"agl_conformance._suites.{kind}").suite.rules


def subjects(kind: str, name: str, settings: Mapping[str, Any], kit: str | None) -> list[Subject]:
    """One for each of the plugin's kits."""
    rules_of(kind)
    if (":" in name or kit) and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with _surroundings(kind):
        plugin = load_plugin("engine" if kind in ("sampler", "learner") else kind, name)
        names = kit or getattr(plugin, "conformance", ())
        kits = [_import_kit(each) for each in ([names] if isinstance(names, str) else names)]
    if kind == "adapter" and not kits:
        raise UsageError(
            f"the adapter {name!r} has no sample agents: name their module in its class's "
            "`conformance`, or pass --kit"
        )
    if kind == "environment" and not kits:
        raise UsageError(
            f"the environment {name!r} has no kit: name its module in the class's `conformance`, "
            "or pass --kit"
        )
    if kind == "device" and (missing := plugin().missing()):
        raise AbsentHardware(f"device {name!r} is not available: {missing}")
    usual = {"url": "sqlite:///{folder}/store.db"} if (kind, name) == ("store", "sqlite") else {}
    found = [
        Subject(name, plugin, each, {**usual, **getattr(each, "settings", {}), **settings})
        for each in kits or [None]
    ]
    if kind == "store" and not all("url" in subject.settings for subject in found):
        raise UsageError(f"give the store {name!r} a database that it may fill: --set url=...")
    return found


def _import_kit(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise UsageError(f"the kit {name} fails to import ({_describe(error)})") from error


def about(subject: Subject) -> dict[str, str | None]:
    library = getattr(subject.kit, "library", None)
    return {
        "title": getattr(subject.kit, "title", subject.name),
        "library": library,
        "version": library and metadata.version(library),
    }


def check(kind: str, rule: Rule, subject: Subject) -> Result:
    def result(status: Any, detail: str = "") -> Result:
        return Result(rule.name, rule.promise, status, detail, rule.fix * (status == "failed"))

    excuses = getattr(subject.kit, "unsupported", getattr(subject.plugin, "unsupported", {}))
    if rule.name in excuses:
        if rule.optional and str(excuses[rule.name] or "").strip():
            return result("unsupported", excuses[rule.name])
        why = "needs a reason to be" if rule.optional else "cannot be"
        return result("failed", f"this rule {why} listed in `unsupported`")
    # A broken plugin may leave a process that still writes there, which must not hide the result.
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with _surroundings(kind) as refused, scratch as folder:
        try:
            outcome = rule.check(dataclasses.replace(subject, folder=Path(folder)))
            if inspect.isawaitable(outcome):
                asyncio.run(asyncio.wait_for(outcome, _RULE_SECONDS))
        except NotApplicable as reason:
            return result("unsupported", str(reason))
        except Exception as error:
            detail = str(error) if isinstance(error, Broken) else _describe(error)
            if refused:
                detail += f" (it tried to reach {', '.join(sorted(set(refused)))})"
            return result("failed", detail)
    return result("passed")


@contextlib.contextmanager
def _surroundings(kind: str) -> Iterator[list[str]]:
    """Quiet, and for an agent offline: a call that escapes must not reach a provider."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        offline() if kind in ("adapter", "environment") else contextlib.nullcontext([]) as refused,
    ):
        yield refused


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} at {Path(frame.filename).name}:{frame.lineno}"
