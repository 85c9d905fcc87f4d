"""The core's executors, with one rule broken in each subclass."""

import asyncio
import contextlib
import dataclasses
from unittest import mock

from agl import UsageError
from agl._runner.inline import InlineExecutor
from agl._runner.processes import ProcessExecutor


class Rollouts(InlineExecutor):
    seen = "'queued': 20"

    def __init__(self, spec, *args):
        super().__init__(dataclasses.replace(spec, run="another"), *args)


class Concurrency(InlineExecutor):
    seen = "expected 4, got 2"

    def __init__(self, spec, bounds, log_file):
        super().__init__(spec, (1, 1), log_file)


class BadAgent(InlineExecutor):
    seen = "`start` returned"

    async def start(self):
        with contextlib.suppress(UsageError):
            await super().start()


class Replacement(ProcessExecutor):
    seen = "after 5 s"

    async def watch(self):
        await asyncio.Event().wait()


class Isolation(ProcessExecutor):
    seen = "after 5 s"

    async def watch(self):
        await asyncio.Event().wait()


class Children(InlineExecutor):
    seen = "still running"

    async def start(self):
        self._patch = mock.patch("agl._runner.attempt.kill_trees")
        self._patch.start()
        await super().start()

    async def stop(self):
        await super().stop()
        self._patch.stop()


class Scaling(ProcessExecutor):
    seen = "expected 2, got 1"

    def __init__(self, spec, bounds, log_file):
        super().__init__(spec, (1, 1), log_file)


class Stopping(InlineExecutor):
    seen = "after `stop`"

    async def stop(self):
        pass
