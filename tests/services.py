"""Real servers on loopback, which a test or a benchmark can kill and start again."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil


class Missing(Exception):
    """A program is not installed."""


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := shutil.which(name) or (debian and str(debian[-1])):
        return found
    raise Missing(f"{name} is not on the PATH (conda-forge has it; see .ci/run)")


def free_port():
    """Below the range that the system hands out, so that it stays free while its server is down."""
    for port in range(20000 + int.from_bytes(os.urandom(2)) % 10000, 32000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    def __init__(self, command, log, port=None, **options):
        self.command, self.log, self.port, self.options = (
            list(map(str, command)),
            log,
            port,
            options,
        )
        self.url = f"http://127.0.0.1:{port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)
        deadline = time.monotonic() + 120
        while not self.ready():
            alive = self.process.poll() is None and time.monotonic() < deadline
            assert alive, Path(self.log).read_text()[-3000:]
            time.sleep(0.05)

    def ready(self):
        return not self.port or listens(self.port)

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                return [
                    leader := psutil.Process(self.process.pid),
                    *leader.children(recursive=True),
                ]
        return []

    def kill(self):
        """`kill -9`, of it and all that it started."""
        members = self.family()
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)


class _Postgres(Process):
    def start(self):
        # Left by a kill, and its process id may linger.
        Path(self.command[2], "postmaster.pid").unlink(missing_ok=True)
        super().start()

    def ready(self):
        command = [
            program("pg_isready"),
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            "agl",
        ]
        return subprocess.run(command).returncode == 0


@contextlib.contextmanager
def database(kind):
    """Yields its URL, and its process, which SQLite lacks."""
    # Not in pytest's folders, which only their owner can enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder, port = Path(name), free_port()
        data, log = folder / "data", folder / "log"
        if kind == "sqlite":
            yield f"sqlite:///{folder}/store.db", None
        elif kind == "postgresql":
            user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}  # it refuses root
            if user:
                shutil.chown(folder, "nobody")
            (folder / "password").write_text("pg@secret")
            setup = [
                "-D",
                data,
                "-U",
                "agl",
                "-A",
                "scram-sha-256",
                "--pwfile",
                folder / "password",
            ]
            setup += ["-E", "UTF8", "--no-locale", "--no-sync"]
            subprocess.run([program("initdb"), *setup], check=True, capture_output=True, **user)
            command = [program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""]
            with _Postgres(command, log, port, **user) as process:
                yield f"postgresql://agl:pg%40secret@127.0.0.1:{port}/postgres", process
        else:
            data.mkdir()
            command = [program("mongod"), "--dbpath", data, "--port", port, "--nounixsocket"]
            command += ["--wiredTigerCacheSizeGB", 1, "--setParameter", "enableTestCommands=1"]
            with Process(command, log, port) as process:
                yield f"mongodb://127.0.0.1:{port}/agl", process


class _LlamaServer(Process):
    def ready(self):
        try:
            return bool(urllib.request.urlopen(f"{self.url}/health"))
        except urllib.error.URLError:
            return False


def llama_server(gguf, *flags):
    command = [program("llama-server"), "--model", gguf, "--host", "127.0.0.1"]
    command += ["--port", port := free_port(), "--ctx-size", 1024, "--parallel", 1, "--threads", 1]
    return _LlamaServer(
        [*command, "--offline", "--no-webui", *flags], gguf.with_suffix(".log"), port
    )


def agl_server(folder, store=None, *flags, token=None):
    port, store = free_port(), store or f"sqlite:///{folder}/server.db"
    command = [sys.executable, "-m", "agl", "serve", "--store", store, "--port", port, *flags]
    return Process(command, Path(folder, "server.log"), port, env=with_token(token))


def agl_runner(folder, server, *arguments, token=None, python=sys.executable):
    command = [python, "-m", "agl", "run", *arguments, "--server", server.url]
    return Process(command, Path(folder, "runners.log"), env=with_token(token), cwd=folder)


def with_token(token):
    return os.environ | ({"AGL_TOKEN": token} if token else {})


# Where Ray allows a second node, it looks for its own address by a socket towards a public one.
_JOIN = """
from ray._private import ray_constants, services
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
from ray.scripts.scripts import main
main()
"""


@contextlib.contextmanager
def ray_cluster(python=sys.executable, cpus=2, nodes=1, resources=None):
    """Yields the environment that reaches it. Each node has `cpus` and `resources`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        port = free_port()
        env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        env["RAY_worker_niceness"] = "0"  # or tests that run beside it starve its workers
        env |= {"GLOO_SOCKET_IFNAME": "lo", "RAY_prestart_worker_first_driver": "0"}
        # With no such file Ray asks the clouds' metadata addresses where it is, statistics or not.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        command = ["start", "--block", "--node-ip-address=127.0.0.1"]
        command += ["--disable-usage-stats", f"--num-cpus={cpus}"]
        command += [f"--resources={json.dumps(resources or {})}"]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        head = ["--head", f"--port={port}", f"--temp-dir={folder}", "--include-dashboard=false"]
        for node in range(nodes):
            program = [python, "-c", _JOIN] if node else [Path(python).with_name("ray")]
            words = program + command + ([f"--address=127.0.0.1:{port}"] if node else head)
            log, home = Path(folder, f"log-{node}"), {"HOME": folder, "PYTHONUNBUFFERED": "1"}
            started = stack.enter_context(Process(words, log, port, env=os.environ | env | home))
            while "Ray runtime started" not in log.read_text():
                assert started.process.poll() is None, log.read_text()
                time.sleep(0.1)
        yield os.environ | env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}


def tinker_server(folder, model):
    """SkyRL's, on a CPU. It starts its own engine by repeating the `uv run` that started it."""
    environment = Path(__file__).parents[1] / ".envs/skyrl"
    if not (environment / "installed").exists():
        raise Missing("there is no open Tinker server: run `make .envs/skyrl/installed`")
    port, programs = free_port(), Path(sys.executable).parent
    # Batches of one size, since JAX compiles each shape anew.
    sizes = {"sample_max_num_sequences": 8, "train_micro_batch_size": 1}
    sizes |= {"max_lora_adapters": 48, "max_lora_rank": 4}
    command = [programs / "uv", "run", "--no-project", "-m", "skyrl.tinker.api"]
    command += ["--base-model", model, "--backend", "jax", "--backend-config", json.dumps(sizes)]
    command += ["--host", "127.0.0.1", "--port", port, "--checkpoints-base", folder / "weights"]
    command += ["--database-url", f"sqlite:///{folder}/tinker.db"]
    env = {"VIRTUAL_ENV": str(environment), "PATH": f"{programs}:{os.environ['PATH']}"}
    env |= {"UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "TINKER_TELEMETRY": "0", "DO_NOT_TRACK": "1"}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    env |= {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return Process(command, folder / "tinker.log", port, env=os.environ | env, cwd=folder)


@contextlib.contextmanager
def browser(chromium):
    """Headless, and able to reach loopback alone."""
    from playwright.sync_api import sync_playwright

    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)
