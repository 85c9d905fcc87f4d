"""An executor starts and watches runners."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class RunnerSpec:
    """All that a runner needs. It is JSON, unless `agent` is a function."""

    run: str
    store: str = field(repr=False)
    gateway: str
    agent: str | Callable[..., Any] | None = None
    command: str | None = None
    reward: str | Callable[..., Any] | None = None
    concurrency: int = 64
    lease: float = 30.0
    adapters: list[str] | None = None
    """None means all that are installed."""
    python: str | None = None
    """The interpreter of the agent's environment, if it is not this one."""
    policy_models: list[str] | None = None
    """The model names that tell the policy's clients from a judge's, where nothing else does."""
    workspace: str | None = None
    """None means "sandbox" if the reward takes a `workspace`, and otherwise none."""
    workspace_reads: list[str] = field(default_factory=list)
    workspace_memory_mb: int = 1024
    runners: int = 1
    """How many may share this machine's memory."""
    env: str | None = None
    """KIND:NAME of an environment, which brings the agent."""
    env_args: dict[str, Any] = field(default_factory=dict, repr=False)


class Executor(Protocol):
    """Keeps runners alive. Built as `Executor(spec, (fewest, most), log_file)`.

    With no log file, what the agent prints goes to standard error.
    """

    async def start(self) -> None:
        """Return once the agent is loaded. Raises UsageError if it cannot be."""
        ...

    async def watch(self) -> None:
        """Scale and replace runners until cancelled. Raises AGLError if they keep failing."""
        ...

    async def stop(self) -> None: ...
