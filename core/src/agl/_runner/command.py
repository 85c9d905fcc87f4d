"""Runs a `--command` program on one task."""

import asyncio
import contextlib
import json
import os
import signal
from asyncio.subprocess import PIPE, Process

from agl._contracts.chat import LLM
from agl._contracts.rollouts import Task
from agl._contracts.workspace import Workspace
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
    own = {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}
    env = _tracing_variables(llm) | own | _model_variables(llm)
    if not (own.get("GOOGLE_API_KEY") or own.get("GEMINI_API_KEY")):  # or Gemini may be a judge
        env |= _google_variables(llm)
    process = await asyncio.create_subprocess_shell(
        command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, start_new_session=True
    )
    output, tail = await _communicate(process, json.dumps(task))
    if code := process.returncode:
        is_transient = code == RETRY_EXIT_CODE or any(map(is_transient_line, _raised(tail)))
        raise AgentError(_exit_message(code, tail), is_transient=is_transient)
    return output


async def run_in(workspace: Workspace, llm: LLM, *, sends_traces: bool) -> str:
    """No exit earns a retry: here the model can print anything, and choose the exit code."""
    variables = (_tracing_variables(llm) if sends_traces else {}) | _model_variables(llm)
    async with workspace.started(variables | _google_variables(llm), llm.base_url) as process:
        output, tail = await _communicate(process, workspace.prompt)
    if process.returncode:
        raise AgentError(_exit_message(process.returncode, tail or output[-_TAIL:].strip()))
    return output


def _exit_message(code: int, tail: str) -> str:
    last_line = tail.rpartition("\n")[2]
    return f"the command exited with {code}: {last_line}\n{tail}"


async def _communicate(process: Process, text: str) -> tuple[str, str]:
    """Its output, and the end of its standard error."""
    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(text.encode(errors="replace") + b"\n")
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
    return output.decode(errors="replace"), tail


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


def _tracing_variables(llm: LLM) -> dict[str, str]:
    return {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{llm.base_url}/traces",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"authorization=Bearer%20{llm.api_key}",
    }


def _model_variables(llm: LLM) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": llm.base_url,
        "OPENAI_API_BASE": llm.base_url,
        "OPENAI_API_KEY": llm.api_key,
        "OPENAI_MODEL": llm.model,
        "ANTHROPIC_BASE_URL": llm.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": llm.api_key,
    }


def _google_variables(llm: LLM) -> dict[str, str]:
    return {
        "GOOGLE_GEMINI_BASE_URL": llm.base_url.removesuffix("/v1"),
        "GEMINI_API_KEY": llm.api_key,
    }
