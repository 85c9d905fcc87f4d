"""The rules for a workspace. Its commands need only a POSIX shell."""

import asyncio
import os
from typing import Any

from agl.plugin import RunnerSpec
from agl_conformance._rules import Subject, Suite, expect, expect_equal

suite = Suite()


async def _printed(subject: Subject, command: str, times: int = 1) -> list[str]:
    """What the command prints in each of some rollouts, one after the other."""
    task, outputs = {"prompt": "Do it."}, []
    # A listener of our own stands for the gateway, which these commands never call.
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
        gateway = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        places: Any = subject.plugin(RunnerSpec("run", "", gateway, command=command))
        for _ in range(times):
            async with (
                places.open(task) as workspace,
                workspace.started({"OPENAI_BASE_URL": gateway}, gateway) as process,
            ):
                output, errors = await process.communicate(workspace.prompt.encode())
            expect(process.returncode == 0, f"the command failed: {errors.decode()}")
            outputs.append(output.decode().strip())
    return outputs


@suite.rule(fix="Pipe the command's three streams, and give it `variables`.")
async def streams(subject: Subject) -> None:
    """The command reads the task's prompt, and has the gateway's variables."""
    found = await _printed(subject, 'cat; echo "${OPENAI_BASE_URL:+ Yes.}"')
    expect_equal(found, ["Do it. Yes."], "the command's output")


@suite.rule(fix="Make a new folder and a new HOME in each `open`.")
async def fresh(subject: Subject) -> None:
    """No rollout finds what another left in its folder or its HOME."""
    mark = f"agl-conformance-{os.getpid()}"
    files = f'{mark} "$HOME/{mark}"'
    found = await _printed(subject, f"ls {files} 2>/dev/null; touch {files}", 2)
    expect_equal(found, ["", ""], "what each rollout found")


@suite.rule(fix="Start the command with only the variables that it needs.")
async def secrets(subject: Subject) -> None:
    """The user's own variables, which may hold keys, do not reach the command."""
    os.environ["CONFORMANCE_SECRET"] = "leaked"
    try:
        found = await _printed(subject, 'echo "$CONFORMANCE_SECRET"')
    finally:
        del os.environ["CONFORMANCE_SECRET"]
    expect_equal(found, [""], "the variable's value there")
