"""Plain folders, with one rule broken in each subclass."""

import asyncio
import contextlib
import os
import tempfile
from asyncio.subprocess import PIPE


class Sound:
    capacity = 1

    def __init__(self, spec):
        self.command = spec.command

    @contextlib.asynccontextmanager
    async def open(self, task):
        self.prompt = task["prompt"]
        with self.new_folder() as self.folder:
            yield self

    def new_folder(self):
        return tempfile.TemporaryDirectory()

    def env(self, variables):
        return variables

    @contextlib.asynccontextmanager
    async def started(self, variables, gateway):
        env = self.env(variables) | {"HOME": self.folder}
        yield await asyncio.create_subprocess_shell(
            self.command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=self.folder, env=env
        )


class Streams(Sound):
    seen = "the command's output"

    def env(self, variables):
        return {}


class Fresh(Sound):
    seen = "what each rollout found"

    def new_folder(self):
        self.kept = getattr(self, "kept", None) or tempfile.TemporaryDirectory()
        return contextlib.nullcontext(self.kept.name)


class Secrets(Sound):
    seen = "leaked"

    def env(self, variables):
        return os.environ | variables
