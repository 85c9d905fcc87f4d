"""The command that installs a missing package of ours, from wherever the core came."""

import importlib.util
import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

_TORCH = ("agl-renderer", "agl-engine-torch")
# The packages for each plugin. All are listed: pip cannot find one of a checkout's from another.
PACKAGES = {
    ("engine", "torch"): _TORCH,
    ("engine", "vllm"): (*_TORCH, "agl-engine-vllm"),
    ("engine", "tinker"): (*_TORCH, "agl-engine-tinker"),
    ("engine", "litellm"): ("agl-engine-litellm",),
    **{("workspace", name): ("agl-environments",) for name in ("sandbox", "folder")},
    ("device", "cuda"): ("agl-device-cuda",),
    ("device", "ascend"): ("agl-device-ascend",),
    **{("algorithm", name): ("agl-algorithm-rl",) for name in ("grpo", "ppo", "dpo", "sft")},
    **{("algorithm", name): ("agl-algorithm-apo",) for name in ("apo", "gepa", "select")},
    ("algorithm", "verl"): (*_TORCH, "agl-algorithm-rl", "agl-algorithm-verl"),
    **{("store", name): ("agl-store-postgres",) for name in ("postgres", "postgresql")},
    **{("store", name): ("agl-store-mongo",) for name in ("mongodb", "mongodb+srv")},
    ("executor", "ray"): ("agl-executor-ray",),
    ("environment", "mcp"): ("agl-environments", "agl-environment-mcp"),
    ("environment", "reasoning-gym"): ("agl-environment-reasoning-gym",),
    ("environment", "verifiers"): ("agl-environment-verifiers",),
    **{("command", name): (f"agl-command-{name}",) for name in ("import", "report", "tasks")},
}


def install_command(*packages: str, python: str | None = None) -> str:
    core = metadata.distribution("agl-core")
    sources = _sources({name: _folder_of(name) for name in packages}, core)
    return pip("install", *sources, python=python)


def reinstall_command(package: metadata.Distribution) -> str:
    return pip("install", *_sources({package.name: None}, package))


def _folder_of(package: str) -> str:
    kind, _, name = package.removeprefix("agl-").partition("-")
    if kind in ("adapter", "algorithm", "command", "environment"):
        return f"{kind}s/{name}"
    return kind if kind in ("core", "environments") else f"backends/{package.removeprefix('agl-')}"


def _sources(folders: dict[str, str | None], like: metadata.Distribution) -> list[str]:
    """pip's arguments for the same source as `like`: a git URL, a checkout or a folder of wheels.

    `folders` has each package's folder in AGL's repository, or None for `like` itself.
    """
    origin = json.loads(like.read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        url = f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
        inner = (folder or origin.get("subdirectory") for folder in folders.values())
        return [f"{url}#subdirectory={each}" if each else url for each in inner]
    source = _local_path(origin.get("url", ""))
    if source and "dir_info" in origin:
        paths = [source.parent / folder if folder else source for folder in folders.values()]
        if all(path.is_dir() for path in paths):
            return list(map(str, paths))
    # Never a bare name: PyPI could offer a stranger's package under it. It takes no "+local".
    pins = [f"{name}=={like.version}" for name in folders]
    if "+" not in like.version:
        return pins
    # pip does not record the folder of a wheel that it found by name.
    wheels = str(source.parent) if source and source.is_file() else "FOLDER_OF_WHEELS"
    return ["--find-links", wheels, *pins]


def _local_path(url: str) -> Path | None:
    from urllib.request import url2pathname  # it is slow to import

    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None


def pip(*arguments: str, python: str | None = None) -> str:
    """The command for this environment, or for that of another `python`."""
    if importlib.util.find_spec("pip"):
        other = ["--python", python] if python else []
        return shlex.join([sys.executable, "-m", "pip", *other, *arguments])
    return shlex.join(["uv", "pip", *arguments, "--python", python or sys.executable])
