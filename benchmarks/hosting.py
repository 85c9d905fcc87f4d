"""The demo's score under `agl eval`, `agl host` and llama.cpp, and how soon a stream begins."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anthropic
import openai
import transformers
from measuring import AGL, ROOT

sys.path.insert(0, str(ROOT / "tests"))
import services
from gguf_files import write_gguf

EXAMPLE = ROOT / "examples/sql"
# The example's own graph, in a process that knows only the URL.
SCORE = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from sql_agent import solve
tasks = [json.loads(line) for line in open(sys.argv[1])]
print(sum(ThreadPoolExecutor(int(sys.argv[2])).map(solve, tasks)) / len(tasks))
"""
STORY = [{"role": "user", "content": "Write a very long story about the sea, in ten chapters."}]


def score(url: str, tasks: Path, at_once: int) -> float:
    env = os.environ | {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "PYTHONPATH": str(EXAMPLE),
    }
    return float(
        subprocess.check_output([sys.executable, "-c", SCORE, tasks, str(at_once)], env=env)
    )


def timed(pieces: Iterable[object], started: float) -> dict[str, float]:
    times = [time.monotonic() - started for piece in pieces if piece]
    return {"pieces": len(times), "first_seconds": times[0], "share": times[0] / times[-1]}


def streaming(url: str) -> dict[str, dict[str, float]]:
    asked: dict[str, Any] = {"model": "m", "messages": STORY, "max_tokens": 200}
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    messages = anthropic.Anthropic(base_url=url, api_key="unused").messages
    started = time.monotonic()
    first = timed((c.choices[0].delta.content for c in chat.create(**asked, stream=True)), started)
    started = time.monotonic()
    with messages.stream(**asked) as stream:
        return {"openai": first, "anthropic": timed(stream.text_stream, started)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", default="runs/demo-0")
    run = parser.parse_args().run
    tasks = run.with_name("demo-tasks") / "val.jsonl"
    evaluate = [*AGL, "eval", f"{EXAMPLE}/sql_agent.py:solve", "--config", EXAMPLE / "demo.yaml"]
    printed = subprocess.check_output([*evaluate, "--data", tasks, "--model", run, "--json"])
    result: dict[str, Any] = {"eval": json.loads(printed)["mean_reward"]}
    with tempfile.TemporaryDirectory() as scratch:
        command = [*AGL, "host", run, "--port", port := services.free_port()]
        with services.Process(command, Path(scratch, "log"), port) as host:
            result |= {"host": score(host.url, tasks, 32), "streaming": streaming(host.url)}
        subprocess.run(
            [*AGL, "export", run, export := Path(scratch, "model")], check=True, stdout=sys.stderr
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        gguf = write_gguf(export, tokenizer, Path(scratch, "model.gguf"))
        with services.llama_server(gguf, "--temp", 0) as server:
            result["llama-server"] = score(server.url, tasks, 1)
    print(json.dumps(result))
