"""What an algorithm works with: ask for rollouts, read their triplets, report and publish."""

import contextlib
import re
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from agl._errors import AGLError, UsageError
from agl._models import Metered
from agl._parts import Parts
from agl._returns import return_of, returns, worst_case
from agl._scores import commonest_failure, standard_error
from agl._tally import Tally
from agl._types import Resource, Rollout, Task, Trajectory, Triplet

Listener = Callable[[int, Mapping[str, float]], None]


class Run:
    """One training run, as its algorithm sees it. Steps count from 1; step 0 is before training."""

    def __init__(
        self,
        parts: Parts,
        train_tasks: list[Task],
        val_tasks: list[Task],
        listeners: Sequence[Listener] = (),
    ) -> None:
        self.train_tasks = train_tasks
        self.val_tasks = val_tasks
        self.engine = parts.engine
        self.model = parts.options.model
        self.steps = parts.options.steps
        self.seed = parts.options.seed
        self.folder = parts.folder.path
        self.checkpoints = parts.folder.checkpoints
        self.prompts: dict[str, str] = dict(parts.folder.record.get("prompts", {}))
        """The agent's prompts at the start, by parameter. Complete after the first rollout."""
        self.request_defaults = parts.options.request_defaults
        """The `extra` fields that the run's settings add to the agent's calls."""
        self._parts = parts
        self._listeners = listeners
        self._pattern = parts.options.agent_match
        self._agents_seen: set[str | None] = set()
        self._any_selected = False
        self._tally = Tally(parts.options)
        self._lowest = 0.0

    async def collect(
        self,
        step: int,
        tasks: Sequence[Task] | Mapping[int, Task],
        group_size: int,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
    ) -> list[list[Trajectory]]:
        """Run each task `group_size` times, and return one group for each.

        Several calls may be under way at once: give each its tasks by group number, which with
        the step seeds the sampling. `resources` picks versions other than the published ones.
        """
        numbered = tasks if isinstance(tasks, Mapping) else dict(enumerate(tasks))
        groups = await self._parts.roll_out(numbered, step, group_size, temperature, resources)
        if self._parts.recorder.failure:
            raise self._parts.recorder.failure
        for group in groups:
            self._tally.add(group)
            for trajectory in group:
                self._note(trajectory)
        if self._agents_seen and not self._any_selected:
            names = ", ".join(sorted(name or "(unnamed)" for name in self._agents_seen))
            matched = any(map(self._matches, self._agents_seen))
            cause = "the setting policies" if matched else f"--agent-match {self._pattern!r}"
            hint = " (a bare HTTP client must send its name in the header AGL-Agent)" * matched
            raise UsageError(f"{cause} matches no call; names seen: {names}{hint}")
        return [await self._parts.blend.hold_for_review(group) for group in groups]

    async def reviewed(self) -> list[list[Trajectory]]:
        """Earlier groups that were held for human scores, and now have them all."""
        return await self._parts.blend.reviewed()

    async def validate(self, step: int) -> dict[str, float]:
        """Run the validation tasks once, and return the metrics to report.

        Choose among checkpoints by `val_worst_case`, which no failure of any kind can raise.
        """
        parts = self._parts
        rollouts = await parts.measure(self.val_tasks, "val", step, self._note)
        if parts.recorder.failure:
            raise parts.recorder.failure
        # The floor never rises, or a policy would gain by looping on its worst tasks.
        history = await parts.store.metrics(parts.folder.id)
        lows = [*map(return_of, rollouts), *(each.get("val_lowest") for each in history.values())]
        self._lowest = min([self._lowest, *worst_case(lows)])
        values = returns(rollouts, parts.options, self._lowest)
        if not (counted := [value for value in values if value is not None]):
            raise AGLError(f"every validation rollout failed. {commonest_failure(rollouts)}")
        return {
            "val_reward": statistics.fmean(counted),
            "val_error": standard_error(counted),
            "val_failed": sum(rollout.reward is None for rollout in rollouts),
            "val_lowest": self._lowest,
            "val_worst_case": statistics.fmean(worst_case(values, self._lowest)),
        }

    def selects(self, triplet: Triplet) -> bool:
        """Whether this call may be trained on: it fits `--agent-match`, and is not frozen."""
        return triplet.policy is not None and self._matches(triplet.agent)

    async def account(
        self,
        step: int,
        verdicts: Mapping[str, str | None],
        advantages: Iterable[tuple[Triplet, float]] = (),
    ) -> None:
        """Record for each rollout id why it was left out, or None if this step trained on it."""
        credit: dict[str, dict[str, float]] = defaultdict(dict)
        for triplet, advantage in advantages:
            credit[triplet.rollout_id][triplet.call_id] = advantage
        trained = [id for id, reason in verdicts.items() if reason is None]
        await self._parts.store.annotate(
            {id: {"trained_at": step, "advantages": credit[id]} for id in trained}
        )
        await self._parts.store.account(verdicts)

    async def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Store and show a step's metrics, with those of the groups collected since the last.

        Call it once, before the step's checkpoint.
        """
        meter = self._parts.recorder.meter
        spent = {"tokens": meter.tokens} | ({"cost": meter.cost} if meter.cost else {})
        metrics, self._tally = (
            {**self._tally.metrics(), **spent, **metrics},
            Tally(self._parts.options),
        )
        await self._parts.store.put_metrics(self._parts.folder.id, step, metrics)
        self._parts.progress.step_done(step, metrics)
        for listener in self._listeners:
            listener(step, metrics)

    async def propose(self, resource: Resource) -> None:
        """Store a version, for `collect` to try."""
        await self._parts.store.put_resource(self._parts.folder.id, resource)

    async def publish(self, resource: Resource) -> None:
        """Make this the version that new rollouts use."""
        await self._parts.publish(resource)

    async def helper(
        self, model: str | None = None, engine: str | None = None, endpoint: str | None = None
    ) -> Metered:
        """A model to `complete` the algorithm's own requests. By default it is the run's."""
        parts = self._parts
        chosen = await parts.models.get(model, engine, endpoint) if model else parts.engine
        return Metered(chosen, parts.recorder.meter)

    @contextlib.asynccontextmanager
    async def answering_with(self, model: Resource) -> AsyncIterator[None]:
        """Inside, another model on the same kind of engine answers the agent."""
        parts, before = self._parts, self._parts.resources["llm"]
        engine = parts.engine
        if model.value != self.model:
            engine = await parts.models.get(model.value, None, None)
        parts.recorder.engine = engine
        await parts.publish(model)
        try:
            yield
        finally:
            parts.recorder.engine, parts.resources["llm"] = parts.engine, before
            await parts.models.release(engine)

    def _note(self, trajectory: Trajectory) -> Rollout:
        """Learn the agent's prompts and names from it."""
        for span in trajectory.spans:
            if span.kind == "rollout":
                self.prompts = span.attributes.get("prompts", {}) | self.prompts
        for triplet in trajectory.triplets:
            self._agents_seen.add(triplet.agent)
            if self.selects(triplet):
                self._any_selected = True
            elif triplet.step_reward:
                self._parts.warn_once(
                    f"The calls of {triplet.agent or '(unnamed)'} are not trained, so the rewards "
                    "that they get teach nothing: return those, or name an agent that is trained."
                )
        return trajectory.rollout

    def _matches(self, agent: str | None) -> bool:
        return not self._pattern or (agent is not None and bool(re.search(self._pattern, agent)))
