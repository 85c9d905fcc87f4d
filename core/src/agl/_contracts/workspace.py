"""A workspace is a fresh folder and HOME, in which one rollout of a `--command` runs."""

from asyncio.subprocess import Process
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from agl._contracts.rollouts import Task


class Workspace(Protocol):
    """The reward function gets it, once the command has ended."""

    prompt: str
    """The command's standard input. The rest of the task may hold the answer."""

    def started(
        self, variables: Mapping[str, str], gateway: str
    ) -> AbstractAsyncContextManager[Process]:
        """The command, with pipes for its three streams, in a session of its own.

        `variables` lead it to the gateway. Raises Retry if the fault is the machine's.
        """
        ...


class Workspaces(Protocol):
    """Built as `Workspaces(spec)` in each runner. Raises UsageError if it cannot work there."""

    capacity: int
    """How many this runner may have at once."""

    def open(self, task: Task) -> AbstractAsyncContextManager[Workspace]: ...
