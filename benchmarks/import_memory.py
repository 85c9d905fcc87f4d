"""The peak memory of `agl import`, on one large export."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WORDS = [f"{first}{second}" for first in "bdfgklmnprst" for second in ("a", "en", "ilo", "ound")]


def spans(turns: int) -> Iterator[dict[str, Any]]:
    """Fifty conversations run side by side. Each call repeats its history, and is its own trace."""
    draws, count = random.Random(0), 0

    def message(role: str, words: int, end: str = "") -> dict[str, Any]:
        text = " ".join(draws.choices(WORDS, k=words)) + end
        return {"role": role, "parts": [{"type": "text", "content": text}]}

    system = message("system", 300)
    while True:
        chats = [[system] for _ in range(50)]
        for chat in chats * turns:
            count += 1
            contact = f" I am user{count}@example.com, +1 415 555 {count % 10_000:04d}."
            chat += [message("user", 40, contact * (len(chat) == 1)), message("assistant", 120)]
            attributes = {
                "gen_ai.operation.name": "chat",
                "gen_ai.input.messages": json.dumps(chat[:-1]),
                "gen_ai.output.messages": json.dumps(chat[-1:]),
            }
            pairs = [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()]
            ids = {"traceId": f"{count:032x}", "spanId": f"{count:016x}"}
            yield ids | {"startTimeUnixNano": str(count), "attributes": pairs}


def write(path: Path, size: int, turns: int, *, by_line: bool) -> None:
    opening, closing = '{"resourceSpans":[{"scopeSpans":[{"spans":[', "]}]}]}\n"
    with path.open("w") as file:
        file.write(opening)
        for span in spans(turns):
            size -= file.write(json.dumps(span))
            if size <= 0:
                break
            file.write(closing + opening if by_line else ",")
        file.write(closing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--by-line", action="store_true", help="in place of one JSON object")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder, "export.json")
        write(export, args.megabytes * 10**6, args.turns, by_line=args.by_line)
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "agl", "import", export, "--out", folder], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak_mb = peak * (1 if sys.platform == "darwin" else 1024) // 10**6
    print(json.dumps({"peak_mb": peak_mb, "seconds": round(time.monotonic() - started)}))
