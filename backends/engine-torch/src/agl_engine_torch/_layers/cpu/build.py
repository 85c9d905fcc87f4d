"""Compiles the kernels for this CPU, once, and loads them."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from agl_engine_torch._layers.cpu.structures import TYPES

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC"]
_TREE = "ipiiiiiidpipipipp"
_SIGNATURES = {
    "linear": "ippip",
    "rms_norm": "ipppiipd",
    "apply_rope": "ipipiiippd",
    "silu_and_mul": "ipppii",
    "tree_forward": _TREE,
    "tree_backward": f"{_TREE}ppppi",
    "decode": "ipiiiidpipipippp",
    "decode_layers": "ippipppp",
}


class BuildError(Exception):
    """The kernels cannot be compiled or loaded on this machine."""


@functools.cache
def load() -> ctypes.CDLL:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise BuildError("they need Linux, and an x86 CPU with AVX2")
    if not (compiler := shutil.which(os.environ.get("CXX", "c++"))):
        raise BuildError("there is no C++ compiler")
    try:
        loaded = ctypes.CDLL(str(_built(compiler)))
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler} says: {error.stderr.strip()[:200]}") from None
    except (OSError, RuntimeError) as error:
        raise BuildError(error) from None
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [TYPES[letter] for letter in signature], None
    return loaded


def _built(compiler: str) -> Path:
    def run(*arguments: object) -> str:
        command = [compiler, *_FLAGS, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    sources = sorted(_HERE.glob("*.cpp"))
    # Machines may share a home folder, so the name hashes the compiler's and the CPU's macros too.
    texts = [run("-dM", "-E", "-x", "c++", os.devnull), *_FLAGS]
    texts += [path.read_text() for path in (*sources, *sorted(_HERE.glob("*.h")))]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "agl"
    path = folder / f"kernels-{hashlib.sha256(''.join(texts).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run("-shared", *sources, "-o", Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    return path
