"""Loopback servers for the suites: the scripted engine over HTTP, and a dead-end proxy."""

import asyncio
import contextlib
import json
import os
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from unittest import mock

from agl.plugin import ChatRequest, EngineSpec, Options, RequestError, ScriptedEngine


class _Handler(BaseHTTPRequestHandler):
    def send_json(self, status: int, body: Any) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def _serving(handler: type[_Handler]) -> Iterator[str]:
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _Chat(_Handler):
    """Chat completions in vLLM's shape, with token ids."""

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        known = {
            key: body[key] for key in ChatRequest.__dataclass_fields__ if body.get(key) is not None
        }
        engine = ScriptedEngine(EngineSpec("scripted"), Options())
        try:
            completion = asyncio.run(engine.complete(ChatRequest(**known)))
        except RequestError as error:
            return self.send_json(400, {"error": {"message": str(error), "code": error.code}})
        choices = [
            vars(choice)
            | {"index": i, "logprobs": {"content": [{"logprob": p} for p in choice.logprobs]}}
            for i, choice in enumerate(completion.choices)
        ]
        usage = {name: getattr(completion, name) for name in ("prompt_tokens", "completion_tokens")}
        reply = {"choices": choices, "prompt_token_ids": completion.prompt_ids, "usage": usage}
        self.send_json(200, reply | {"object": "chat.completion", "model": body["model"]})


@contextlib.contextmanager
def scripted_server() -> Iterator[str]:
    with _serving(_Chat) as url:
        yield f"{url}/v1"


@contextlib.contextmanager
def offline() -> Iterator[list[str]]:
    """Clients made inside reach loopback alone. Yields the addresses that they were refused."""
    refused: list[str] = []

    class Refuse(_Handler):
        def do_CONNECT(self) -> None:
            refused.append(self.path)
            self.send_json(403, {"error": {"message": "the conformance suite is offline"}})

        do_GET = do_POST = do_CONNECT

    with _serving(Refuse) as url, mock.patch.dict(os.environ):
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        os.environ.update(proxies | {name.upper(): value for name, value in proxies.items()})
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL"):
            os.environ.pop(name, None)
        os.environ.update(OPENAI_API_KEY="not-a-key", ANTHROPIC_API_KEY="not-a-key")
        os.environ.update(DO_NOT_TRACK="1", CREWAI_DISABLE_TELEMETRY="true")
        os.environ.update(CREWAI_TRACING_ENABLED="false", LANGSMITH_TRACING="false")
        yield refused
