"""A fresh working folder and HOME for each rollout of a `--command`, in a sandbox or not."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agl import Retry, UsageError
from agl.plugin import RunnerSpec
from agl_environments import _bridge, _memory, _task_files
from agl_environments._mounts import PYTHON, Mounts
from agl_environments._sandbox import Execution, Limits, kill, watch

# The same in every rollout: harnesses put them in their prompts, which a group then shares.
_FOLDER, _HOME = Path("/sandbox/work"), Path("/sandbox/home")
_ETC = {
    "passwd": f"agent:x:1000:1000::{_HOME}:/bin/bash\n",
    "group": "agent:x:1000:\n",
    "hosts": "127.0.0.1 localhost\n",
}
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "DO_NOT_TRACK")
_OPT_OUT = "or set workspace=folder to let the model's commands use your files and network"
_PIPES: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


class Workspace:
    """What a reward function gets as `workspace`. It is removed when that function returns."""

    def __init__(
        self, root: Path, task: Mapping[str, Any], spec: RunnerSpec, mounts: Mounts | None
    ) -> None:
        self.folder, self.home = root / "workspace", root / "home"
        self._root, self._spec, self._mounts = root, spec, mounts
        self.prompt: str = task.get("prompt") or task.get("question") or ""
        if not (self.prompt and isinstance(self.prompt, str)):
            raise UsageError("in a workspace, each task needs a text as `prompt` or `question`")
        _task_files.fill(self.folder, task, "files")
        _task_files.fill(self.home, task, "home")
        for name, text in _ETC.items():
            (root / name).write_text(text)

    def run(self, command: str, *, seconds: float = 60, output_bytes: int = 2**20) -> Execution:
        """Runs a shell command in the folder, in the agent's sandbox but with no gateway."""
        megabytes = self._spec.workspace_memory_mb
        (limits := Limits(seconds, megabytes, output_bytes, "none")).check()
        streams: Any = {**_PIPES, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        runner, inside = socket.socketpair()
        with runner:
            with inside:
                arguments, options = self._launch(command, {}, inside, 0)
                process = subprocess.Popen[bytes](arguments, **options, **streams)
            with process, _memory.limited(process.pid, megabytes) as exceeded:
                try:
                    if self._mounts:
                        if not (listener := _bridge.listener_from(runner)):
                            printed = watch(process, limits).output
                            raise Retry(f"the sandbox does not start: {printed.strip()}")
                        listener.close()
                    done = watch(process, limits)
                finally:
                    kill(process)
        self._make_safe()
        return Execution(done.output, done.exit_code, "memory") if exceeded.is_set() else done

    @contextlib.asynccontextmanager
    async def started(self, variables: Mapping[str, str], gateway: str) -> AsyncIterator[Process]:
        port, megabytes = urlsplit(gateway).port or 80, self._spec.workspace_memory_mb
        async with contextlib.AsyncExitStack() as stack:
            runner, inside = map(stack.enter_context, socket.socketpair())
            arguments, options = self._launch(self._spec.command or "", variables, inside, port)
            process = await asyncio.create_subprocess_exec(*arguments, **options, **_PIPES)
            inside.close()
            stack.callback(kill, process)
            exceeded = stack.enter_context(_memory.limited(process.pid, megabytes))
            if self._mounts:
                if not (listener := await asyncio.to_thread(_bridge.listener_from, runner)):
                    kill(process)
                    printed = (await process.communicate())[1].decode(errors="replace")
                    raise Retry(f"the sandbox does not start: {printed.strip()}")
                await stack.enter_async_context(_bridge.forwarding(listener, port))
            yield process
        if exceeded.is_set():
            raise MemoryError(f"the command used over {megabytes} MB (workspace_memory_mb)")
        await asyncio.to_thread(self._make_safe)

    def _make_safe(self) -> None:
        if self._mounts:
            _task_files.make_safe(self.folder, _FOLDER, self._mounts.programs())
            _task_files.make_safe(self.home, _HOME, self._mounts.programs())

    def _launch(
        self, command: str, variables: Mapping[str, str], channel: socket.socket, port: int
    ) -> tuple[list[str], dict[str, Any]]:
        # Your own variables may hold keys, which `env` would put into the training data.
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {**variables}
        # A new one each time: programs may be mounted in it, and a link must not redirect that.
        scratch = tempfile.mkdtemp(dir=self._root)
        options = {"cwd": self.folder, "start_new_session": True}
        if not self._mounts:
            env |= {"HOME": str(self.home), "TMPDIR": scratch}
            return ["/bin/sh", "-c", command], options | {"env": env}
        # The reward's command may name programs and tests that the agent's did not.
        mounts = Mounts([self._spec.command or "", command], self._spec.workspace_reads)
        flags: list[Any] = [shutil.which("bwrap"), "--unshare-all", "--unshare-user"]
        flags += ["--as-pid-1"]  # so that nothing which it started is alive once it has ended
        flags += ["--die-with-parent", "--cap-drop", "ALL", "--uid", 1000, "--gid", 1000]
        flags += ["--hostname", "sandbox", "--dev", "/dev"]
        flags += ["--proc", "/proc", "--remount-ro", "/proc"]
        flags += ["--bind", scratch, "/tmp", "--bind", scratch, "/dev/shm"]
        flags += ["--bind", self.folder, _FOLDER, "--bind", self.home, _HOME, *mounts.flags()]
        for name in _ETC:
            flags += ["--ro-bind", self._root / name, f"/etc/{name}"]
        flags += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _FOLDER]
        flags += [PYTHON, "-I", "-S", "-c", _bridge.LAUNCHER]
        env |= {"HOME": str(_HOME), "USER": "agent", "SHELL": "/bin/bash"}
        options |= {"env": env, "pass_fds": [channel.fileno()]}
        return list(map(str, [*flags, channel.fileno(), port, command])), options


class Folders:
    """Workspaces with no sandbox, for a harness that brings its own."""

    _mounts: Mounts | None = None

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        # The other half is for the model, which may not be loaded yet.
        share = _memory.available() // 2 // spec.runners
        self.capacity = max(share // (spec.workspace_memory_mb * 2**20), 1)

    @contextlib.asynccontextmanager
    async def open(self, task: Mapping[str, Any]) -> AsyncIterator[Workspace]:
        root = tempfile.TemporaryDirectory(prefix="agl-workspace-", ignore_cleanup_errors=True)
        try:
            path = Path(root.name).resolve()
            yield await asyncio.to_thread(Workspace, path, task, self._spec, self._mounts)
        finally:
            await asyncio.to_thread(root.cleanup)


class Sandboxes(Folders):
    def __init__(self, spec: RunnerSpec) -> None:
        super().__init__(spec)
        if not shutil.which("bwrap"):
            needs = "install bubblewrap (Linux)"
            raise UsageError(f"there is no sandbox to run the command in: {needs}, {_OPT_OUT}")
        self._mounts = Mounts([spec.command or ""], spec.workspace_reads)
        with tempfile.TemporaryDirectory() as root:
            try:
                Workspace(Path(root).resolve(), {"prompt": "?"}, spec, self._mounts).run("true")
            except Retry as error:
                raise UsageError(f"{error}: allow user namespaces, {_OPT_OUT}") from None
