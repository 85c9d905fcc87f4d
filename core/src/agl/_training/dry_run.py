"""A dry run: the agent runs a few tasks on a scripted model, and nothing is kept."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl._contracts import registry
from agl._contracts.errors import AGLError
from agl._contracts.options import Options, parse
from agl._contracts.returns import returns
from agl._contracts.reward import RewardPart
from agl._contracts.rollouts import Task
from agl._reports.scores import Score, commonest_failure, score
from agl._storage.lineage import resolve_prompts
from agl._training.options import CoreOptions
from agl._training.plan import Plan, Program
from agl._training.run import TrainingRun
from agl._training.startup import started
from agl._training.validations import Validations

_TASKS = 4


@dataclass(frozen=True)
class DryRunResult:
    score: Score
    calls: dict[str, int]
    """For each agent's name, how many calls it made."""
    selected: list[str]
    """The agents that would be trained."""
    missing: list[str]
    """Packages that training needs. Without them, only the core's settings were checked."""
    tools: dict[str, str] = field(default_factory=dict)
    """The description of each tool that the agent offered the model."""


class _ChatOptions(Options):
    chats: bool = False  # SFT's setting, read here even if its package is missing


class DryRun:
    def __init__(self, values: Mapping[str, Any]) -> None:
        core = parse(CoreOptions, values)
        chosen = (("engine", core.engine_name), ("algorithm", core.algorithm))
        self._missing = [package for each in chosen if (package := registry.missing_package(*each))]
        self._plan = None if self._missing else Plan(values)
        self._has_chats = parse(_ChatOptions, values).chats
        own = {key: value for key, value in values.items() if key in CoreOptions.model_fields}
        own.pop("algorithm", None)
        here = {"store": None, "queue": None, "runners": 1, "max_runners": None, "attempts": 1}
        free = {"engine": "scripted", "endpoint": None, "budget": None, "log_to": []}
        free |= dict.fromkeys(("user_model", "user_engine", "user_endpoint"))
        free |= {"rewards": _dry_run_rewards(core.rewards)}
        if core.judge:
            free |= {"judge_engine": "scripted", "judge_endpoint": None, "rewards": []}
        self._scripted = Plan(own | here | free)

    async def run(self, program: Program, train: list[Task], val: list[Task]) -> DryRunResult:
        if self._plan:
            self._plan.algorithm()[0].check(train, val)
        plan, model = self._scripted, self._scripted.core.model
        engine, prompts = plan.engine("scripted", training=False), resolve_prompts(model)
        # With chats=true the training rows are not tasks, so only validation tasks can run.
        tasks = val if self._has_chats else train
        if not tasks:
            return DryRunResult(score([], []), {}, [], self._missing)
        with tempfile.TemporaryDirectory() as path:
            async with (
                started(plan, program, Path(path)) as services,
                services.session(plan, engine, prompts, name="the scripted model") as session,
            ):
                needs = self._plan.algorithm()[0].needs if self._plan else "gradients"
                session.recorder.needs_tokens = needs != "text"
                validations = Validations(session.store, session.folder, plan.core)
                run = TrainingRun(session, validations, train, val)
                # Two of each at once, as in a group: state that rollouts share shows up here.
                groups = await run.collect(1, tasks[:_TASKS], 2, None)
                trajectories = [trajectory for group in groups for trajectory in group]
                held_out = dict(enumerate(val[:_TASKS]))
                trajectories += await session.measure(held_out, "val", 0, lambda each: each)
        rollouts = [trajectory.rollout for trajectory in trajectories]
        triplets = [triplet for each in trajectories for triplet in each.triplets]
        result = score(rollouts, returns(rollouts, plan.core))
        if not result.succeeded:
            raise AGLError(
                f"every rollout of the dry run failed. {commonest_failure(rollouts, whole=True)}"
            )
        if not triplets:
            raise AGLError(
                "no call reached the model: build the client from the agent's `llm` "
                "parameter, or give it no base URL"
            )
        calls = Counter(triplet.agent or "(unnamed)" for triplet in triplets)
        selected = {t.agent or "(unnamed)" for t in triplets if run.selects(t)}
        made = (call.model_call for each in trajectories for call in each.calls)
        offered = (tool["function"] for call in made for tool in call["tools"])
        tools = {tool["name"]: tool.get("description") or "" for tool in offered}
        return DryRunResult(result, dict(calls), sorted(selected), self._missing, tools)


def _dry_run_rewards(parts: list[RewardPart]) -> list[RewardPart]:
    """Rules run, and the scripted model is the judge. People and reward models are left out."""
    kept = [
        part.model_copy(update={"engine": "scripted", "endpoint": None})
        for part in parts
        if part.use not in ("human", "model")
    ]
    return kept if len(kept) == len(parts) else [*kept, RewardPart(use="agent", name="(stand-in)")]
