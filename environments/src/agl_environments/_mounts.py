"""What a sandboxed command can read: the system, and the programs and files that it names."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from agl import UsageError

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc, which may hold passwords.
_SETTINGS = ("alternatives", "ld.so.cache", "localtime", "nsswitch.conf", "os-release", "ssl/certs")
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()


class Mounts:
    def __init__(self, commands: Sequence[str], reads: Sequence[str]) -> None:
        self._system = [*map(Path, _SYSTEM), *(Path("/etc", name) for name in _SETTINGS)]
        self._private = [Path.cwd(), Path.home()]
        words = [word for command in commands for word in _words(command)]
        # npm's programs are scripts for node, and this Python starts the command.
        programs = filter(None, map(shutil.which, ["node", *(w for w in words if "/" not in w)]))
        files = [word for word in words if os.path.isabs(word) and os.path.isfile(word)]
        self._named = sorted({Path(os.path.abspath(each)) for each in (*programs, *files)})
        found = {root for path in self._named for root in _installation(path)}
        found.update(_installation(PYTHON))
        found = {root for root in found if not any(p.is_relative_to(root) for p in self._private)}
        for path in (Path(os.path.abspath(os.path.expanduser(each))) for each in reads):
            if not path.exists():
                raise UsageError(f"workspace_reads names {path}, which does not exist")
            found.add(path)
        self.roots = sorted(path for path in found if path.exists() and not self._is_system(path))

    def _is_system(self, path: Path) -> bool:
        return _is_in(path, self._system) and not _is_in(path, self._hidden())

    def _hidden(self) -> list[Path]:
        """As in a container whose project is /usr/src/app."""
        return [path for path in self._private if _is_in(path.parent, self._system)]

    def flags(self) -> list[str]:
        flags = [word for path in self._system for word in ("--ro-bind-try", path, path)]
        flags += [word for path in self._hidden() for word in ("--tmpfs", path)]
        for root in self.roots:
            if not _is_in(root.parent, self.roots):
                flags += ["--ro-bind", root, root]
        for path in self._named:
            if not (_is_in(path, self.roots) or self._is_system(path)):
                flags += ["--symlink", path.resolve(), path]
        flags += [word for path in self._hidden() for word in ("--remount-ro", path)]
        return list(map(str, flags))

    def programs(self) -> list[Path]:
        """Where a link may lead, as a virtual environment's `python` does."""
        return [Path("/usr/bin"), *(root for root in self.roots if root.is_file())]


def _words(command: str) -> Iterator[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with contextlib.suppress(ValueError):  # a here-document may hold a lone quote
        yield from lexer


def _is_in(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _installation(program: Path) -> Iterator[Path]:
    yield (real := program.resolve())
    if real.parent.name == "bin":
        yield real.parents[1] / "lib"
    yield from (folder for folder in real.parents if folder.name == "node_modules")
    for environment in (program.parent.parent, real.parent.parent):
        if (config := environment / "pyvenv.cfg").exists():
            yield environment
            homes = map(Path, re.findall(r"(?m)^home = (.+)", config.read_text()))
            for folder in (*homes, (environment / "bin/python").resolve().parent):
                yield from (*folder.glob("python*"), folder.parent / "lib")
