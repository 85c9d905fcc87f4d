"""Runs the user's code away from the runner's own loop, which must keep renewing leases."""

import asyncio
import contextlib
import inspect
import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any

from agl import _tracing
from agl._agent import arguments_for, load_function, name_of, prompts_of
from agl._errors import UsageError, describe
from agl._interfaces import RunnerSpec
from agl._stores import SECRET_VARIABLES
from agl._types import LLM, Rollout, Task

SHARED_LOOP_THREAD = "agl-agents"
_GRACE_SECONDS = 2.0


class AgentError(Exception):
    """The user's code failed. The first line says how, and the rest where."""


class Agent:
    """A function, or a command and its reward function."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._command = spec.command
        target = spec.reward if spec.command else spec.agent
        assert target
        self.is_command = bool(spec.command)
        by_otlp = self.is_command and target == "otlp"
        self._function = (lambda task, output: None) if by_otlp else load_function(target)
        if spec.command:
            try:
                inspect.signature(self._function).bind("task", "output")
            except TypeError:
                raise UsageError(f"{name_of(target)} must take (task, output)") from None
        else:
            arguments_for(self._function, {"llm": None})
        self._abandoned: dict[threading.Thread, float] = {}
        # One loop for every async rollout: a module-level async client binds to the first it meets.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name=SHARED_LOOP_THREAD, daemon=True).start()

    @property
    def stuck(self) -> bool:
        """Whether code that was given up on is still running. Only the process's end stops it."""
        self._abandoned = {t: since for t, since in self._abandoned.items() if t.is_alive()}
        return any(time.monotonic() - since > _GRACE_SECONDS for since in self._abandoned.values())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def run(
        self, rollout: Rollout, trace: _tracing.Trace, resources: Mapping[str, Any]
    ) -> Any:
        task = rollout.task
        if self._command:
            output = await _run_command(self._command, task, trace.llm)
            return await self._call(trace, lambda: self._function(task, output), {})
        arguments = arguments_for(self._function, {**resources, "llm": trace.llm})
        # The trainer never imports the agent, and learns of its prompts before the first step.
        prompts = {} if rollout.step else prompts_of(self._function)
        about = {"prompts": prompts} if prompts.keys() - resources.keys() else {}
        return await self._call(trace, lambda: self._function(task, **arguments), about)

    async def _call(
        self, trace: _tracing.Trace, call: Callable[[], Any], about: dict[str, Any]
    ) -> Any:
        result: Future[Any] = Future()

        def work() -> None:
            with contextlib.suppress(InvalidStateError):  # the runner stopped waiting
                try:
                    root = _tracing.OpenSpan(trace, "rollout", "rollout", None, None)
                    with _tracing.inside(root):
                        value = call()
                        if inspect.isawaitable(value):
                            value = self._await(value, result)
                        root.end({**about, "returned_none": value is None})
                except BaseException as error:
                    result.set_exception(_agent_error(error))
                else:
                    result.set_result(value)

        thread = threading.Thread(target=work, name="agl-rollout", daemon=True)
        thread.start()
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._abandoned[thread] = time.monotonic()
            raise

    def _await(self, awaitable: Awaitable[Any], result: Future[Any]) -> Any:
        done: Future[Any] = Future()

        async def guarded() -> None:
            try:
                done.set_result(await awaitable)
            except BaseException as error:  # sys.exit() must not stop the shared loop
                done.set_exception(error)

        running = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        result.add_done_callback(lambda _: result.cancelled() and running.cancel())
        return done.result()

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()


def _agent_error(error: BaseException) -> AgentError:
    return AgentError(f"{describe(error)}\n{''.join(traceback.format_exception(error))}")


async def _run_command(command: str, task: Task, llm: LLM) -> str:
    tracing = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{llm.base_url}/traces",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"authorization=Bearer%20{llm.api_key}",
    }
    inherited = {k: v for k, v in os.environ.items() if k not in SECRET_VARIABLES}
    environment = (
        tracing
        | inherited
        | {
            "OPENAI_BASE_URL": llm.base_url,
            "OPENAI_API_BASE": llm.base_url,
            "OPENAI_API_KEY": llm.api_key,
            "OPENAI_MODEL": llm.model,
            "ANTHROPIC_BASE_URL": llm.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": llm.api_key,
        }
    )
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_shell(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
    )
    try:
        output, errors = await process.communicate(json.dumps(task).encode() + b"\n")
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.killpg(process.pid, signal.SIGKILL)  # its children too
            else:
                process.kill()
    if process.returncode:
        tail = errors.decode(errors="replace").strip()[-4000:]
        last_line = tail.rpartition("\n")[2]
        raise AgentError(f"the command exited with {process.returncode}: {last_line}\n{tail}")
    return output.decode(errors="replace")
