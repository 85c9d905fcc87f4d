"""Our gateway, with durable writes, against Agent Lightning's, which keeps calls in memory."""

import argparse
import asyncio
import contextlib
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
from gateway_parts import PROMPT_TOKENS
from measuring import AGL, ROOT, peer, report, spread

sys.path.insert(0, str(ROOT / "tests"))
from services import Process, free_port

CLIENTS = 64
Target = tuple[str, str]
"""A base URL and a key."""
numbers = itertools.count()


async def load(targets: list[Target], seconds: float) -> list[float]:
    """Each client calls again as soon as it is answered. Returns every call's seconds."""
    template = json.dumps(
        {
            "model": "fixed",
            "messages": [{"role": "user", "content": "%d" + " word" * PROMPT_TOKENS}],
        }
    ).encode()
    times, end = [], time.monotonic() + seconds

    async def client(url: str, key: str) -> None:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        while (started := time.monotonic()) < end:
            body = template % next(numbers)
            async with session.post(f"{url}/chat/completions", data=body, headers=headers) as reply:
                if b"word word" not in (text := await reply.read()) or reply.status != 200:
                    sys.exit(f"{url} answered {reply.status}: {text[:300]}")
            times.append(time.monotonic() - started)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*itertools.starmap(client, targets))
    return times


def ours(stack: contextlib.ExitStack, folder: Path, upstream: str) -> list[Target]:
    files = [folder / f"key-{n}" for n in range(CLIENTS)]
    (folder / "tasks.json").write_text(json.dumps([{"file": str(file)} for file in files]))
    command = [*AGL, "eval", ROOT / "benchmarks/gateway_parts.py:lend", "--model=fixed"]
    command += ["--data", folder / "tasks.json", "--endpoint", upstream, "--run", folder / "run"]
    command += ["--timeout=3600", "--set=max_calls=1000000", "--set=adapters=[]"]
    running = stack.enter_context(Process(command, folder / "agl.log"))
    while not all(file.exists() and file.stat().st_size for file in files):
        if running.process.poll() is not None:
            sys.exit((folder / "agl.log").read_text())
        time.sleep(0.1)
    return [(llm["base_url"], llm["api_key"]) for llm in (json.loads(f.read_text()) for f in files)]


async def theirs(
    stack: contextlib.ExitStack, folder: Path, upstream: str, python: str
) -> list[Target]:
    interpreter = peer(
        "agentlightning", "agentlightning==1.0.2", "uvloop", "httptools", python=python
    )
    command = [
        interpreter,
        "-m",
        "agentlightning.server",
        "host=127.0.0.1",
        f"port={(port := free_port())}",
    ]
    command += ["key=secret", "default_proxy.model_name=fixed"]
    url = stack.enter_context(Process(command, folder / "peer.log", port, cwd=folder)).url
    rollouts = [{"input": {}, "rollout_id": f"r{n}"} for n in range(CLIENTS)]
    headers = {"Authorization": "Bearer secret"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        await session.post(f"{url}/api/models", json=[{"model": "fixed", "endpoint": upstream}])
        await session.post(f"{url}/api/rollouts", json=rollouts)
    route = "{}/proxy/rollout/r{}/attempt/0/mode/train/openai/v1"
    return [(route.format(url, n), "secret") for n in range(CLIENTS)]


async def compare(args: argparse.Namespace, folder: Path) -> dict[str, dict[str, Any]]:
    added: list[list[float]] = [[], []]
    rates: list[list[float]] = [[], []]
    with contextlib.ExitStack() as stack:
        command = [sys.executable, ROOT / "benchmarks/gateway_parts.py", port := free_port()]
        upstream = stack.enter_context(Process(command, folder / "upstream.log", port)).url + "/v1"
        sides = [ours(stack, folder, upstream), await theirs(stack, folder, upstream, args.python)]
        for targets in sides:
            await load(targets, 1)
        for _, (side, targets) in itertools.product(range(args.rounds), enumerate(sides)):
            direct = median(await load([(upstream, "none")], 0.5))
            added[side].append(1000 * (median(await load(targets[:1], args.seconds)) - direct))
            started = time.monotonic()
            rates[side].append(
                len(await load(targets, args.seconds)) / (time.monotonic() - started)
            )

    def case(unit: str, figures: list[list[float]], ratios: list[float]) -> dict[str, Any]:
        named = zip(("agl", "agentlightning"), figures, strict=True)
        return {"ratio": spread(ratios)} | {f"{n}_{unit}": round(median(v), 2) for n, v in named}

    return {
        "added_latency": case("ms", added, [b / a for a, b in zip(*added, strict=True)]),
        "throughput": case("per_second", rates, [a / b for a, b in zip(*rates, strict=True)]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement")
    parser.add_argument("--python", default=">=3.12", help="the peer's interpreter, or its version")
    parser.add_argument("--device", help="no model runs, so it changes nothing")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report(asyncio.run(compare(arguments, Path(scratch))), arguments.json)
