"""The agent of the fault run. It writes down each span that was acknowledged to it."""

import json
import os
import re
import resource
import secrets
import signal
import time
import urllib.request
from typing import Any

import psutil

import agl

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_leaked: list[bytes] = []


def _leak() -> None:
    limit = psutil.Process().memory_info().vms + 2**27
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    while True:
        _leaked.append(bytes(2**23))


VICES = {
    "exit": lambda: os._exit(3),
    "sleep": lambda: time.sleep(10**6),
    "leak": _leak,
    "segfault": lambda: signal.raise_signal(signal.SIGSEGV),
    "freeze": lambda: re.match(r"(a+)+$", "a" * 60 + "b"),  # holds the GIL
}


def _post(llm: agl.LLM, path: str, body: dict[str, Any]) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(llm.base_url + path, json.dumps(body).encode(), headers)
    with _opener.open(request) as response:
        return json.load(response)


def solve(task: dict[str, Any], llm: agl.LLM) -> float:
    def acknowledged(span_id: str) -> None:
        ledger = os.open(task["ledger"], os.O_WRONLY | os.O_APPEND)
        os.write(ledger, f"{task['n']} {span_id}\n".encode())
        os.close(ledger)

    for turn in ("first", "second"):
        reply = _post(llm, "/chat/completions", {"messages": [{"role": "user", "content": turn}]})
        acknowledged(call_id := reply["id"].removeprefix("chatcmpl-"))
        agl.emit_message(call_id)
    if vice := task.get("vice"):
        VICES[vice]()
    span = {"spanId": secrets.token_hex(8), "name": "over OTLP"}
    _post(llm, "/traces", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    acknowledged(span["spanId"])
    return task["n"]
