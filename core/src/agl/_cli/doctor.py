"""Finds what is installed, what is missing or broken, and the command that fixes it."""

import platform
from dataclasses import dataclass, field
from importlib import metadata

from agl._contracts import registry
from agl._contracts.errors import UsageError, describe
from agl._contracts.installing import PACKAGES, install_command, pip, reinstall_command

_ADAPTERS = {
    "langgraph": "langgraph",
    "langchain": "langgraph",
    "autogen-agentchat": "autogen",
    "crewai": "crewai",
    "openai-agents": "openai",
    "agent-framework-core": "agent-framework",
    "semantic-kernel": "semantic-kernel",
    "metagpt": "metagpt",
}
_PURPOSES = {
    ("engine", "torch"): "sampling and training a model here",
    ("algorithm", "grpo"): "GRPO",
}


@dataclass(frozen=True)
class Gap:
    problem: str
    fix: str
    broken: bool = False
    """True if it is installed and fails. False if it is missing."""


@dataclass(frozen=True)
class Report:
    python: str
    packages: dict[str, str]
    frameworks: dict[str, str] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)


def examine() -> Report:
    owners = {entry.dist.name: entry.dist.version for entry in _entries() if entry.dist}
    others = {name: v for name in ("torch", "transformers", "peft") if (v := _version(name))}
    report = Report(platform.python_version(), dict(sorted(owners.items())) | others)
    found = registry.registry()
    for library, adapter in _ADAPTERS.items():
        if not (version := _version(library)):
            continue
        present = adapter in found.targets["adapter"]
        report.frameworks[library] = (
            f"{version}, {f'adapter {adapter}' if present else 'no adapter'}"
        )
        fix = install_command(f"agl-adapter-{adapter}")
        if not present and all(gap.fix != fix for gap in report.gaps):
            report.gaps.append(Gap(f"{library} lacks its adapter, so its calls have no names", fix))
    for (kind, name), purpose in _PURPOSES.items():
        if name not in found.targets[kind]:
            report.gaps.append(
                Gap(f"{purpose} needs the {name} {kind}", install_command(*PACKAGES[kind, name]))
            )
    for name, error in found.broken.items():
        owner = next((entry for entry in _entries() if entry.name == name), None)
        report.gaps.append(_broken(f"the plugin {name!r} is broken: {error}", owner))
    for kind, targets in found.targets.items():
        for name in targets:
            _check_plugin(report, kind, name)
    return report


def _check_plugin(report: Report, kind: str, name: str) -> None:
    try:
        plugin = registry.load_plugin(kind, name)
        if kind == "device":
            device = plugin()
            if missing := device.missing():
                report.devices[name] = f"not available: {missing}"
            else:
                free = f"{device.memory() / 1e9:.1f} GB free"
                report.devices[name] = f"works as {device.setup()}, {device.dtype()}, {free}"
    except Exception as error:
        package = registry.registry().targets[kind][name].replace(":", ".").partition(".")[0]
        owner = next((e for e in _entries() if e.module.partition(".")[0] == package), None)
        is_explained = isinstance(error, UsageError)
        problem = str(error) if is_explained else f"the {kind} {name!r} fails ({describe(error)})"
        report.gaps.append(_broken(problem, owner))


def _entries() -> metadata.EntryPoints:
    return metadata.entry_points(group="agl")


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _broken(problem: str, entry: metadata.EntryPoint | None) -> Gap:
    """Reinstalling the package from its source restores any missing dependency."""
    if not (entry and entry.dist):
        return Gap(problem, pip("check"), broken=True)
    return Gap(problem, reinstall_command(entry.dist), broken=True)
