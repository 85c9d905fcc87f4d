"""The server that `make vllm-cpu` builds, as a peer. Its build is patched: see docs/clusters.md."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[1] / ".envs/vllm-cpu/bin/vllm"


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The defaults were the fastest on two cores of a Zen 5."""
    parser.add_argument("--vllm-dtype", default="bfloat16", choices=("float32", "bfloat16"))
    parser.add_argument("--vllm-compile", action="store_true", help="faster for long replies")
    parser.add_argument("--vllm-block", type=int, default=32, help="tokens in a cache block")
    parser.add_argument("--vllm-reserved", type=int, default=0, help="cores kept from its model")


@contextlib.contextmanager
def serving(model: Path, args: argparse.Namespace) -> Iterator[str]:
    """Its URL. It has no adapter to apply, as when a trainer sends it merged weights."""
    if not PROGRAM.exists():
        sys.exit("run `make vllm-cpu` first")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [PROGRAM, "serve", model, "--served-model-name=model", "--max-model-len=2048"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--dtype={args.vllm_dtype}"]
    command += ["--generation-config=vllm", *["--enforce-eager"] * (not args.vllm_compile)]
    command += [f"--block-size={args.vllm_block}"]
    env = {"VLLM_CPU_NUM_OF_RESERVED_CPU": str(args.vllm_reserved), "VLLM_CPU_KVCACHE_SPACE": "2"}
    env["VLLM_SERVER_DEV_MODE"] = "1"  # for `clear_cache`
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log) as server,
    ):
        try:
            while "Application startup complete" not in (said := Path(log.name).read_text()):
                if server.poll() is not None:
                    sys.exit(said[-6000:])
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def clear_cache(url: str) -> None:
    urllib.request.urlopen(f"{url}/reset_prefix_cache", b"").close()


def sample(url: str, prompts: list[list[int]], n: int, tokens: int) -> list[list[int]]:
    """`n` replies to each prompt, with log-probabilities, as a trainer asks for them."""
    body = {"model": "model", "prompt": prompts, "n": n, "max_tokens": tokens, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return [choice["token_ids"] for choice in json.load(reply)["choices"]]
