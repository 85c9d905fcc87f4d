"""The code environment's limits, on the real bubblewrap."""

import os
import socket
import subprocess
import time

import pytest

from agl import UsageError
from agl_environments import CodeEnv, Execution, run_python


@pytest.fixture(autouse=True)
def _bubblewrap(program):
    program("bwrap")


# Some builds of Python lack os.memfd_create.
MEMORY_FILE = """import ctypes, os
if ctypes.CDLL(None, use_errno=True).memfd_create(b'hog', 0) < 0:
    raise OSError(os.strerror(ctypes.get_errno()))"""


def attempt(code, **limits):
    env = CodeEnv(**limits)
    env.reset(options={"prompt": "Define f.", "tests": "assert f() == 1"})
    observation, reward, ended, _, _ = env.step(f"Here:\n```python\n{code}\ndef f(): return 1\n```")
    assert ended == (reward == 1)
    return observation


def test_right_code_passes_and_may_use_threads_and_its_own_folder():
    code = (
        "import threading, sqlite3\nthreading.Thread(target=print).start()\nopen('x', 'x').close()"
    )
    assert [attempt(code), attempt(code)] == ["The tests pass."] * 2


@pytest.mark.parametrize(
    "code", ["while True: pass", "import os; os.close(1); os.close(2)\nwhile True: pass"]
)
def test_an_endless_loop_is_stopped(code):
    started = time.monotonic()
    assert "time limit" in attempt(code, seconds=0.5)
    assert time.monotonic() - started < 10


def test_the_wait_for_a_busy_core_does_not_count_against_the_time_limit():
    core = min(os.sched_getaffinity(0))
    hogs = [
        subprocess.Popen(["yes"], stdout=subprocess.DEVNULL, start_new_session=True)
        for _ in range(4)
    ]
    try:
        for hog in hogs:
            os.sched_setaffinity(hog.pid, [core])
        code = f"import os, time\nos.sched_setaffinity(0, [{core}])\n"
        code += "while time.process_time() < 0.25: pass"
        assert run_python(code, seconds=0.5) == Execution("", 0)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("hog = [bytearray(2**20) for _ in range(600)]", "memory limit"),
        ("import os; os.fork()", "not permitted"),
        (MEMORY_FILE, "not permitted"),
        ("for n in range(9): open(str(n), 'wb').write(bytes(2**24))", "No space left"),
        ("for _ in range(10**5): print('flood')", "output limit"),
        ("import sys; sys.exit(0)", "ended before they ran"),
    ],
)
def test_a_hog_or_a_cheat_does_not_pass(code, message):
    assert message in attempt(code, seconds=30)


def test_the_hosts_files_and_variables_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (secret := tmp_path / "secret").write_text("kept")
    for code in (f"open('{secret}', 'w')", f"open('{secret}')"):
        assert "FileNotFoundError" in attempt(code)
    assert "Read-only" in attempt("open('../outside', 'w')")
    assert "KeyError" in attempt("import os; os.environ['SECRET']")
    assert secret.read_text() == "kept"
    assert run_python(f"print(open('{secret}').read())", sandbox="none").output == "kept\n"


def test_a_server_on_this_machine_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        code = f"import socket; socket.create_connection({server.getsockname()}, 2)"
        assert "ConnectionRefusedError" in attempt(code)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert attempt(code, sandbox="none") == "The tests pass."
        server.accept()[0].close()


def test_with_no_sandbox_it_refuses_unless_told_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for run in (CodeEnv, lambda: run_python("")):
        with pytest.raises(UsageError, match=r'install bubblewrap.*sandbox="none"'):
            run()
    with pytest.raises(UsageError, match="not False"):
        CodeEnv(sandbox=False)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UsageError, match="fails here"):
        CodeEnv()
