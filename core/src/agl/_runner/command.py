"""Runs a `--command` program on one task."""

import asyncio
import contextlib
import json
import os
import signal

from agl._contracts.chat import LLM
from agl._contracts.rollouts import Task
from agl._runner.transient import RETRY_EXIT_CODE, is_transient_line
from agl._storage.opening import SECRET_VARIABLES

_MOST_OUTPUT = 32 * 2**20
_TAIL = 4000


class AgentError(Exception):
    """The user's code failed. The first line says how, and the rest where."""

    def __init__(self, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient


async def run_command(command: str, task: Task, llm: LLM) -> str:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_shell(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=_environment(llm), start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(json.dumps(task).encode() + b"\n")
    process.stdin.close()
    errors = asyncio.create_task(_tail(process.stderr))
    try:
        output = bytearray()
        while chunk := await process.stdout.read(2**16):
            output += chunk
            if len(output) > _MOST_OUTPUT:
                raise AgentError(
                    f"the command printed over {_MOST_OUTPUT // 2**20} MB, and its output is "
                    "its answer: send its logs to standard error"
                )
        tail = await asyncio.shield(errors)
        await process.wait()
    finally:
        errors.cancel()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.killpg(process.pid, signal.SIGKILL)  # its children too
            else:
                process.kill()
        process._transport.close()  # type: ignore[attr-defined]  # or unread pipes stay open
    if process.returncode:
        last_line = tail.rpartition("\n")[2]
        raise AgentError(
            f"the command exited with {process.returncode}: {last_line}\n{tail}",
            is_transient=process.returncode == RETRY_EXIT_CODE
            or any(map(is_transient_line, _raised(tail))),
        )
    return output.decode(errors="replace")


def _raised(printed: str) -> list[str]:
    """The first line of each exception in the Python traceback that ends this text."""
    *earlier, last = printed.split("Traceback (most recent call last):\n")
    chained = [last] if earlier else []
    for part in reversed(earlier[1:]):
        if not part.rstrip().endswith(("following exception:", "exception occurred:")):
            break
        chained.append(part)
    return [next((x for x in part.splitlines() if x[:1].strip()), "") for part in chained]


async def _tail(stream: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await stream.read(2**20):
        tail = (tail + chunk[-_TAIL:])[-_TAIL:]
    return tail.decode(errors="replace").strip()


def _environment(llm: LLM) -> dict[str, str]:
    tracing = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{llm.base_url}/traces",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"authorization=Bearer%20{llm.api_key}",
    }
    models = {
        "OPENAI_BASE_URL": llm.base_url,
        "OPENAI_API_BASE": llm.base_url,
        "OPENAI_API_KEY": llm.api_key,
        "OPENAI_MODEL": llm.model,
        "ANTHROPIC_BASE_URL": llm.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": llm.api_key,
        "GOOGLE_GEMINI_BASE_URL": llm.base_url.removesuffix("/v1"),
        "GOOGLE_API_KEY": llm.api_key,
        "GEMINI_API_KEY": llm.api_key,
    }
    return tracing | {k: v for k, v in os.environ.items() if k not in SECRET_VARIABLES} | models
