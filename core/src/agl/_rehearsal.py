"""A dry run: the agent meets a few tasks and a scripted model, and nothing is kept."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl import _plugins
from agl._assembly import Plan, Program, assembled
from agl._errors import AGLError
from agl._lineage import resolve_prompts
from agl._options import CoreOptions, parse
from agl._parts import Parts
from agl._returns import returns
from agl._run import Run
from agl._scores import Score, commonest_failure, score
from agl._types import Task

_TASKS = 4


@dataclass(frozen=True)
class Rehearsal:
    score: Score
    calls: dict[str, int]
    """For each agent's name, how many calls it made."""
    selected: list[str]
    """The agents that would be trained."""
    missing: list[str]
    """Packages that training needs. Without them, only the core's settings were checked."""


class DryRun:
    def __init__(self, values: Mapping[str, Any]) -> None:
        core = parse(CoreOptions, values)
        chosen = (("engine", core.engine_name), ("algorithm", core.algorithm))
        self._missing = [package for each in chosen if (package := _plugins.missing_package(*each))]
        self._plan = None if self._missing else Plan(values)
        own = {key: value for key, value in values.items() if key in CoreOptions.model_fields}
        own.pop("algorithm", None)
        here = {"store": None, "queue": None, "runners": 1, "max_runners": None, "attempts": 1}
        free = {"engine": "scripted", "endpoint": None, "rewards": [], "budget": None}
        self._scripted = Plan(own | here | free)

    async def rehearse(self, program: Program, train: list[Task], val: list[Task]) -> Rehearsal:
        if self._plan:
            self._plan.algorithm()[0].check(train, val)

        async def work(parts: Parts) -> Rehearsal:
            run = Run(parts, train, val)
            # Two of each at once, as in a group: state that rollouts share shows up here.
            groups = await run.collect(1, train[:_TASKS], 2, None)
            trajectories = [trajectory for group in groups for trajectory in group]
            trajectories += await parts.measure(val[:_TASKS], "val", 0, lambda each: each)
            rollouts = [trajectory.rollout for trajectory in trajectories]
            triplets = [triplet for each in trajectories for triplet in each.triplets]
            result = score(rollouts, returns(rollouts, parts.options))
            if not result.succeeded:
                raise AGLError(
                    f"every rollout of the dry run failed. {commonest_failure(rollouts)}"
                )
            if not triplets:
                raise AGLError(
                    "no call reached the model: build the client from the agent's `llm` "
                    "parameter, or give it no base URL"
                )
            calls = Counter(triplet.agent or "(unnamed)" for triplet in triplets)
            selected = {t.agent or "(unnamed)" for t in triplets if run.selects(t)}
            return Rehearsal(result, dict(calls), sorted(selected), self._missing)

        with tempfile.TemporaryDirectory() as path:
            async with assembled(self._scripted, program, Path(path), lambda _: None) as machinery:
                engine = self._scripted.engine("scripted", training=False)
                model = self._scripted.core.model
                return await machinery.using(engine, model, work, resolve_prompts(model))
