"""Print the server's resident memory after every 10,000 of 100,000 model calls, as JSONL."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import services

import agl

_CALLS = 20


async def solve(task: dict[str, Any], llm: agl.LLM) -> float:
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {llm.api_key}"}) as session:
        for turn in range(_CALLS):
            body = {"messages": [{"role": "user", "content": f"{turn} {task['text']}"}]}
            async with session.post(f"{llm.base_url}/chat/completions", json=body) as reply:
                reply.raise_for_status()
                await reply.read()
    return 1.0


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        services.agl_server(folder) as server,
        services.agl_runner(folder, server, f"{Path(__file__).resolve()}:solve"),
    ):
        trainer = agl.Trainer(model="none", engine="scripted", server=server.url)
        for calls in range(10_000, 100_001, 10_000):
            started = time.monotonic()
            result = trainer.evaluate(None, [{"text": "x" * 200}] * (10_000 // _CALLS))
            assert not result.failed
            rate = round(10_000 / (time.monotonic() - started))
            megabytes = round(server.family()[0].memory_info().rss / 1e6, 1)
            print(json.dumps({"calls": calls, "mb": megabytes, "calls_a_second": rate}), flush=True)
