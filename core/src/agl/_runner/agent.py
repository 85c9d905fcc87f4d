"""Runs the user's code away from the runner's own loop, which must keep renewing leases."""

import asyncio
import contextlib
import errno
import functools
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any

from agl._contracts.environment import load_environment
from agl._contracts.errors import UsageError, describe
from agl._contracts.executor import RunnerSpec
from agl._contracts.loading import load_function
from agl._contracts.registry import load_plugin
from agl._contracts.rollouts import Rollout, Task
from agl._contracts.workspace import Workspace, Workspaces
from agl._runner.case_insensitive import case_insensitive
from agl._runner.command import AgentError, run_command, run_in
from agl._runner.transient import chain_of, is_transient
from agl._tracing import spans
from agl._tracing.parameters import arguments_for, name_of, prompts_of

Starter = Callable[[Callable[[], None]], None]
SHARED_LOOP_THREAD = "agl-agents"
ALARM_ADVICE = (
    "SIGALRM needs the main thread, which an agent gets as 'file.py:function' with concurrency=1"
)
_GRACE_SECONDS = 2.0
_TICK_SECONDS = 0.1


class Agent:
    """A function, or a command and its reward function."""

    def __init__(self, spec: RunnerSpec, on_main_thread: Starter | None = None) -> None:
        self.is_importable = not (callable(spec.agent) or callable(spec.reward))
        self.shares_process = self.is_importable
        """Whether another task may cause a failure here, so that an isolated retry is useful."""
        self.out_of_resources = False
        """Memory, file descriptors or threads."""
        self._on_main_thread = on_main_thread
        self._command = spec.command
        target = spec.reward if spec.command else spec.agent
        if spec.env:
            target = _environment_agent(spec.env, spec)
        assert target
        self.is_command = bool(spec.command)
        by_otlp = self.rewards_by_otlp = self.is_command and target == "otlp"
        self._function = _no_reward if by_otlp else load_function(target)
        self.workspaces = _workspaces(spec, self._function)
        if spec.command:
            _check_reward(self._function, target, **_given(self._function))
        else:
            arguments_for(self._function, {"llm": None})
        self._abandoned: dict[threading.Event, float] = {}
        # One loop for every async rollout: a module-level async client binds to the first it meets.
        self._loop = asyncio.new_event_loop()
        self._awaited: set[Future[Any]] = set()
        self._ticked_at, self._blocked = time.monotonic(), 0.0
        if not on_main_thread:
            threading.Thread(target=self._run_loop, name=SHARED_LOOP_THREAD, daemon=True).start()

    @property
    def stuck(self) -> bool:
        """Whether the process must be replaced: timed-out code still runs, or resources ran out."""
        self._abandoned = {end: since for end, since in self._abandoned.items() if not end.is_set()}
        latest = time.monotonic() - (0 if self._on_main_thread else _GRACE_SECONDS)
        return self.out_of_resources or any(since <= latest for since in self._abandoned.values())

    @property
    def blocked(self) -> float:
        """The total seconds for which one async rollout has blocked the shared event loop."""
        gap = time.monotonic() - self._ticked_at
        return self._blocked + (gap if gap > 5 * _TICK_SECONDS and len(self._awaited) > 1 else 0)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def run(self, rollout: Rollout, trace: spans.Trace, resources: Mapping[str, Any]) -> Any:
        task = case_insensitive(rollout.task)
        if self.workspaces:
            return await self._run_in_workspace(self.workspaces, task, trace)
        if self._command:
            output = await run_command(self._command, task, trace.llm)
            return await self._call(trace, task, lambda: self._function(task, output), {})
        arguments = arguments_for(self._function, {**resources, "llm": trace.llm})
        # The trainer never imports the agent, and learns of its prompts before the first step.
        prompts = {} if rollout.step else prompts_of(self._function)
        about = {"prompts": prompts} if prompts.keys() - resources.keys() else {}
        return await self._call(trace, task, lambda: self._function(task, **arguments), about)

    async def _run_in_workspace(self, places: Workspaces, task: Task, trace: spans.Trace) -> Any:
        try:
            async with places.open(task) as workspace:
                output = await run_in(workspace, trace.llm, sends_traces=self.rewards_by_otlp)
                given = _given(self._function, workspace)
                reward = functools.partial(self._function, task, output, **given)
                return await self._call(trace, task, reward, {})
        except AgentError:
            raise
        except Exception as error:
            raise _agent_error(error, task) from None

    async def _call(
        self, trace: spans.Trace, task: Task, call: Callable[[], Any], about: dict[str, Any]
    ) -> Any:
        result: Future[Any] = Future()
        ended = threading.Event()

        def work() -> None:
            with contextlib.suppress(InvalidStateError):  # the runner stopped waiting
                try:
                    root = spans.TracedSpan(trace, "rollout", "rollout", None, None)
                    root._attributes = about
                    with spans.inside(root):
                        value = call()
                        if inspect.isawaitable(value):
                            value = self._await(value, result)
                        root.end({"returned_none": value is None})
                except BaseException as error:
                    self.out_of_resources |= self.is_importable and _is_resource_error(error)
                    result.set_exception(_agent_error(error, task))
                else:
                    result.set_result(value)
            ended.set()

        if self._on_main_thread:
            self._on_main_thread(work)
        else:
            threading.Thread(target=work, name="agl-rollout", daemon=True).start()
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._abandoned[ended] = time.monotonic()
            raise

    def _await(self, awaitable: Awaitable[Any], result: Future[Any]) -> Any:
        done: Future[Any] = Future()

        async def guarded() -> None:
            try:
                done.set_result(await awaitable)
            except BaseException as error:  # sys.exit() must not stop the shared loop
                done.set_exception(error)
            self._note_time()
            self._awaited.discard(done)

        if self._on_main_thread:
            self._loop.run_until_complete(guarded())
            return done.result()
        self._awaited.add(done)
        running = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        result.add_done_callback(lambda _: result.cancelled() and running.cancel())
        return done.result()

    def _note_time(self) -> None:
        self._blocked, self._ticked_at = self.blocked, time.monotonic()

    def _run_loop(self) -> None:
        def tick() -> None:
            self._note_time()
            self._loop.call_later(_TICK_SECONDS, tick)

        tick()
        self._loop.run_forever()
        self._loop.close()


def _given(reward: Callable[..., Any], workspace: Workspace | None = None) -> dict[str, Any]:
    return {"workspace": workspace} if "workspace" in inspect.signature(reward).parameters else {}


def _workspaces(spec: RunnerSpec, reward: Callable[..., Any]) -> Workspaces | None:
    if spec.workspace and not spec.command:
        raise UsageError("the setting workspace is for a --command: leave it out")
    name = spec.workspace or ("sandbox" if spec.command and _given(reward) else None)
    return load_plugin("workspace", name)(spec) if name else None


def _environment_agent(env: str, spec: RunnerSpec) -> Callable[..., Any]:
    environment, reward = load_environment(env, spec.env_args), None
    if spec.reward == "otlp":  # as under a judge: no function scores the rollout
        try:
            return environment.agent(None)
        except UsageError:  # it has no reward of its own
            return environment.agent(_no_reward)
    if spec.reward:
        _check_reward(reward := load_function(spec.reward), spec.reward)
    return environment.agent(reward)


def _no_reward(task: Any, output: Any) -> None:
    return None


def _check_reward(
    function: Callable[..., Any], target: str | Callable[..., Any], **more: Any
) -> None:
    try:
        inspect.signature(function).bind("task", "output", **more)
    except TypeError:
        raise UsageError(f"{name_of(target)} must take (task, output)") from None


def _is_resource_error(error: BaseException) -> bool:
    return any(
        isinstance(each, MemoryError)
        or getattr(each, "errno", None) in (errno.ENOMEM, errno.EMFILE)
        or (isinstance(each, RuntimeError) and "can't start new thread" in str(each))
        for each in chain_of(error)
    )


def _agent_error(error: BaseException, task: Task) -> AgentError:
    summary = describe(error)
    if isinstance(error, KeyError) and error.args and str(error.args[0]) not in task:
        summary += f" (the task's keys are {str(list(task))[1:-1]:.300})"
    where = "".join(traceback.format_exception(error))
    return AgentError(f"{summary}\n{where}", is_transient=is_transient(error))
