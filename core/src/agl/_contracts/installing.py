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
    ("algorithm", "verl"): (*_TORCH, "agl-algorithm-verl"),
    **{("store", name): ("agl-store-postgres",) for name in ("postgres", "postgresql")},
    **{("store", name): ("agl-store-mongo",) for name in ("mongodb", "mongodb+srv")},
    ("executor", "ray"): ("agl-executor-ray",),
    ("environment", "mcp"): ("agl-environments", "agl-environment-mcp"),
    ("environment", "reasoning-gym"): ("agl-environment-reasoning-gym",),
    ("environment", "verifiers"): ("agl-environment-verifiers",),
    **{("command", name): (f"agl-command-{name}",) for name in ("import", "report", "tasks")},
}


def install_command(*packages: str) -> str:
    core = metadata.distribution("agl-core")
    return pip("install", *(requirement(name, core, _folder_of(name)) for name in packages))


def _folder_of(package: str) -> str:
    kind, _, name = package.removeprefix("agl-").partition("-")
    if kind in ("adapter", "algorithm", "command", "environment"):
        return f"{kind}s/{name}"
    return kind if kind == "environments" else f"backends/{package.removeprefix('agl-')}"


def requirement(name: str, like: metadata.Distribution, folder: str | None = None) -> str:
    """A pip requirement from the same source as `like`: a checkout, a git URL or an index.

    `folder` is the package's own in AGL's repository, when it is a sibling of `like`.
    """
    from urllib.request import url2pathname  # it is slow to import

    origin = json.loads(like.read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        inner = folder or origin.get("subdirectory")
        commit = origin["vcs_info"]["commit_id"]
        return f"git+{origin['url']}@{commit}" + (f"#subdirectory={inner}" if inner else "")
    if "dir_info" in origin:
        own = Path(url2pathname(urlsplit(origin["url"]).path))
        if (path := own.parent / folder if folder else own).is_dir():
            return str(path)
    return name


def pip(*arguments: str) -> str:
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", *arguments])
    return shlex.join(["uv", "pip", *arguments, "--python", sys.executable])
