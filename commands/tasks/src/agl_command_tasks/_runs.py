"""Writes tasks and tries them. Each is an evaluation, so any model and any agent will do."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp

import agl
from agl.plugin import StoredRun, read_run
from agl_command_tasks._brief import Json

Settings = Mapping[str, Any]
_OF_THE_AGENT = ("command", "env", "reward", "python", "adapters", "policy_models", "workspace")


def ask_writer(requests: Sequence[Json], settings: Settings, temperature: float) -> list[str]:
    """The reply to each. It is empty if the call failed."""
    replies: dict[int, str] = {}

    async def write(task: Json, llm: agl.LLM) -> float:
        url, body = f"{llm.base_url}/chat/completions", requests[task["number"]]
        headers, patient = {"Authorization": f"Bearer {llm.api_key}"}, aiohttp.ClientTimeout()
        async with aiohttp.request(
            "POST", url, json=body | {"model": llm.model}, headers=headers, timeout=patient
        ) as response:
            reply = await response.json()
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        replies[task["number"]] = reply["choices"][0]["message"]["content"] or ""
        return 1.0

    trainer = agl.Trainer(**settings, adapters=[], val_temperature=temperature, max_tokens=4096)
    result = trainer.evaluate(write, [{"number": number} for number in range(len(requests))])
    if result.error or not replies:
        raise agl.AGLError(f"the writer's model failed: {result.error or result.failures}")
    return [replies.get(number, "") for number in range(len(requests))]


async def try_tasks(
    agent: str | None, tasks: Sequence[Json], tries: int, settings: Settings
) -> list[list[float]]:
    """The returns of each task, as training would count them.

    A judge only compares, so half of the tries are then the baseline of the other half.
    """
    baseline = settings["model"] if settings.get("judge") else None
    samples = math.ceil(tries / 2) if baseline else tries
    with tempfile.TemporaryDirectory() as folder:
        trainer = agl.Trainer(**{"val_temperature": 1.0, **settings, "run": folder})
        result = trainer.evaluate(agent, tasks, baseline=baseline, samples=samples)
        if result.error or not result.succeeded:
            raise agl.AGLError(f"the agent finished no task: {result.error or result.failures}")
        async with StoredRun.open(Path(folder)) as run:
            compared = (await run.reading()).evaluations[-1].comparison
    groups: list[list[float]] = [[] for _ in tasks]
    for scored in filter(None, (compared.after, compared.before)):
        for index, value in enumerate(scored.returns):
            if value is not None:
                groups[index // samples].append(value)
    return groups


async def probe(agent: str | None, task: Json, settings: Settings) -> list[Json]:
    """Runs the agent once on a scripted model, which calls no tool. Returns the tools on offer.

    So a mistake in its name or its settings shows before the writer has cost anything.
    """
    if settings.get("model"):
        agl.Trainer(**settings)
    own = {key: value for key, value in settings.items() if key.startswith(_OF_THE_AGENT)}
    own.pop("rewards", None)  # a judge among them would be paid
    if own.get("command") or is_mcp(settings):
        own.setdefault("reward", f"{__name__}:no_reward")
    with tempfile.TemporaryDirectory() as folder:
        trainer = agl.Trainer(**own, engine="scripted", model="scripted", run=folder, attempts=1)
        trainer.evaluate(agent, [task])
        (trajectory,) = await read_run(Path(folder))
    return [tool["function"] for call in trajectory.calls[:1] for tool in call.model_call["tools"]]


def is_mcp(settings: Settings) -> bool:
    return str(settings.get("env")).startswith("mcp:")


def no_reward(task: Json, output: object) -> float:
    return 0.0
