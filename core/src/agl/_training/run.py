"""The `Run` that an algorithm is given."""

import contextlib
import itertools
import logging
import random
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from agl._contracts.algorithm import Run
from agl._contracts.capabilities import Renders
from agl._contracts.chat import Message
from agl._contracts.engine import Engine
from agl._contracts.errors import AGLError, UsageError
from agl._contracts.groups import ScoredGroup
from agl._contracts.logger import Listener
from agl._contracts.rollouts import Resource, Rollout, Task
from agl._contracts.trajectories import Trajectory, Triplet
from agl._contracts.triplets import read_trajectory
from agl._gateway.demonstrations import Demonstration
from agl._gateway.helper_models import MeteredEngine
from agl._reports.comparison import validation_at
from agl._reports.conduct import Conduct
from agl._reports.diagnosis import DiagnosisLogger
from agl._reports.scores import commonest_failure, validation_metrics
from agl._reports.step_metrics import StepMetrics
from agl._training import speakers
from agl._training.session import Session
from agl._training.time_budget import TimeBudget
from agl._training.validations import Validations

logger = logging.getLogger("agl")

_FAILURES_KEPT = 100
_FEWEST_VALIDATED = 32


class TrainingRun(Run):
    def __init__(
        self,
        session: Session,
        validations: Validations,
        train_tasks: list[Task],
        val_tasks: list[Task],
        listeners: Sequence[Listener] = (),
        budget: TimeBudget | None = None,
    ) -> None:
        self.train_tasks = train_tasks
        self.val_tasks = val_tasks
        self.engine = session.engine
        self.model = session.options.model
        self.steps = session.options.steps or 1
        self.seed = session.options.seed
        self.success_reward = session.options.success_reward
        self.folder = session.folder.path
        self.checkpoints = session.folder.checkpoints
        self.prompts: dict[str, str] = dict(session.folder.record.get("prompts", {}))
        self.judge = session.options.judge
        self.request_defaults = session.options.request_defaults
        self.given = frozenset(session.folder.record.get("given", ()))
        self.step_seconds = budget.step_seconds if budget else None
        self._session = session
        self._diagnosis = DiagnosisLogger(
            session.store, session.folder.id, session.folder.record.get("settings", {})
        )
        self._listeners = listeners
        self._budget = budget
        self._pattern = session.options.agent_match
        self._agents_seen: set[str | None] = set()
        self._any_selected = False
        self._step_metrics = StepMetrics(session.options, self.success_reward)
        self._validations = validations
        self.has_any_finished = False
        self.last_failures: list[Rollout] = []
        """Up to 100 of the rollouts that have failed since the last success."""

    @property
    def lowest_return(self) -> float:
        return self._validations.floor

    @property
    def validated_steps(self) -> list[int]:
        return self._validations.steps

    @property
    def validations_since_best(self) -> int:
        return self._validations.since_best

    @property
    def can_spare_validation(self) -> bool:
        return not self._budget or self._budget.can_spare_validation()

    def plan_steps(self, done: int) -> None:
        if budget := self._budget:
            fitting = done + budget.steps_that_fit()
            self.steps = min(fitting, self._session.options.steps or fitting)
            self._session.progress.plan(self.steps, budget.seconds_left)

    async def collect(
        self,
        step: int,
        tasks: Sequence[Task] | Mapping[int, Task],
        group_size: int,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
        *,
        probe: int | None = None,
        against: Mapping[int, str] | None = None,
    ) -> list[list[Trajectory]]:
        session = self._session
        numbered = tasks if isinstance(tasks, Mapping) else dict(enumerate(tasks))
        if self.judge and group_size < 2 and against is None:
            raise UsageError(
                f"--judge compares rollouts of one task, and {session.options.algorithm} runs each "
                "task once: raise group_size if it has one, or use grpo or apo"
            )
        needs_all = session.options.rewards or self.judge
        first = min(probe, group_size) if probe and not needs_all else group_size
        groups = await session.roll_out(
            numbered, step, range(first), temperature, resources, against=against
        )
        if first < group_size:
            pairs = zip(numbered, groups, strict=True)
            varied = {n: group for n, group in pairs if not self._is_flat(group)}
            again, rest = {n: numbered[n] for n in varied}, range(first, group_size)
            more = await session.roll_out(again, step, rest, temperature, resources)
            for group, others in zip(varied.values(), more, strict=True):
                group += others
        for group in groups:
            self._step_metrics.add(group, first, is_flat=self._is_flat(group))
        self._track_failures([each.rollout for each in itertools.chain(*groups)])
        self._check_selection(itertools.chain(*groups))
        return [await session.rewards.hold_for_review(group) for group in groups]

    async def demonstrate(
        self, step: int, tasks: Mapping[int, tuple[Task, Sequence[Message]]]
    ) -> list[Trajectory]:
        if not isinstance(engine := self.engine, Renders):
            raise UsageError(f"{type(engine).__name__} cannot imitate a reply: use engine=torch")
        given = {n: Demonstration(each, engine, self.selects) for n, (_, each) in tasks.items()}
        numbered = {number: task for number, (task, _) in tasks.items()}
        groups = await self._session.roll_out(numbered, step, range(1), 0.0, given=given)
        self._check_selection(trajectories := [each for (each,) in groups])
        return trajectories

    async def reviewed(self) -> list[list[Trajectory]]:
        return await self._session.rewards.reviewed()

    async def validate(self, step: int) -> dict[str, float]:
        session = self._session
        interrupted = await validation_at(session.store, session.folder.id, step)
        await session.store.account({each.id: "interrupted" for each in interrupted})
        began, conduct = time.monotonic(), Conduct(self.success_reward)

        def keep(trajectory: Trajectory) -> Rollout:
            conduct.add([trajectory])
            return self._observe(trajectory)

        rollouts = await self._measure(step, keep)
        if session.recorder.failure:
            raise session.recorder.failure
        self._track_failures(rollouts)
        if not (metrics := validation_metrics(rollouts, session.options, self.lowest_return)):
            raise AGLError(f"every validation rollout failed. {commonest_failure(rollouts)}")
        metrics |= {f"val_{name}": value for name, value in conduct.metrics().items()}
        return metrics | ({"val_seconds": time.monotonic() - began} if self._budget else {})

    async def _measure(self, step: int, keep: Callable[[Trajectory], Rollout]) -> list[Rollout]:
        """With `minutes`, the first validation takes as many tasks as fit, and the others those."""
        session, size, began = self._session, len(self.val_tasks), time.monotonic()
        budget = None if self.validated_steps else self._budget
        count = session.folder.record.get("val_count") or (_FEWEST_VALIDATED if budget else size)
        count = count if budget or self.validated_steps else size
        order, rollouts = random.Random(f"{self.seed}/val").sample(range(size), size), []
        start, against = min(self.validated_steps, default=step), []
        if self.judge and start != step:
            against = await validation_at(session.store, session.folder.id, start)
        while (done := len(rollouts)) < (count := min(count, size)):
            if not self.validated_steps:
                session.folder.update(val_count=count)
            tasks = {row: self.val_tasks[row] for row in sorted(order[done:count])}
            rollouts += await session.measure(tasks, "val", step, keep, against)
            if budget and not session.recorder.failure:
                fitting = int(count * budget.validation_seconds / (time.monotonic() - began))
                count = fitting if fitting >= min(size, 1.25 * count) else count
        if budget and count < size:
            message = "To end on time, each validation takes %d of the %d held-out tasks."
            logger.info(message, count, size)
        return rollouts

    async def validation_rollouts(self, step: int) -> AsyncIterator[Trajectory]:
        store = self._session.store
        for rollout in await validation_at(store, self._session.folder.id, step):
            yield await read_trajectory(store, rollout)

    def selects(self, triplet: Triplet) -> bool:
        return triplet.policy is not None and self.matches(triplet.agent)

    async def account(
        self,
        step: int,
        verdicts: Mapping[str, str | None],
        advantages: Iterable[tuple[Triplet, float]] = (),
    ) -> None:
        credit: dict[str, dict[str, float]] = defaultdict(dict)
        for triplet, advantage in advantages:
            credit[triplet.rollout_id][triplet.call_id] = advantage
        trained = [id for id, reason in verdicts.items() if reason is None]
        await self._session.store.annotate(
            {id: {"trained_at": step, "advantages": credit[id]} for id in trained}
        )
        await self._session.store.account(verdicts)

    async def report(self, step: int, metrics: Mapping[str, float]) -> None:
        meter = self._session.recorder.meter
        spent = {"tokens": meter.tokens} | ({"cost": meter.cost} if meter.cost else {})
        floor = {"lowest_return": self.lowest_return} if self.lowest_return else {}
        metrics = {**self._step_metrics.metrics(self.lowest_return), **spent, **floor, **metrics}
        if self._budget:
            metrics |= self._budget.note(step, metrics)
            if step < self.steps or "val_reward" not in metrics:  # but for the last validation
                self.plan_steps(step)
        self._step_metrics = StepMetrics(self._session.options, self.success_reward)
        await self._session.store.put_metrics(self._session.folder.id, step, metrics)
        if "val_reward" in metrics:
            self._validations.add(step, metrics)
        for at, revised in (await self._validations.rescore()).items():
            metrics |= revised if at == step else {}
            self._diagnosis.revise(at, revised)
        self._session.progress.step_done(step, metrics)
        await self._diagnosis.note(step, metrics)
        for listener in self._listeners:
            listener(step, metrics)

    async def propose(self, resource: Resource) -> None:
        await self._session.store.put_resource(self._session.folder.id, resource)

    async def publish(self, resource: Resource) -> None:
        await self._session.publish(resource)

    async def helper(
        self, model: str | None = None, engine: str | None = None, endpoint: str | None = None
    ) -> MeteredEngine:
        session = self._session
        chosen = await session.models.get(model, engine, endpoint) if model else session.engine
        return MeteredEngine(chosen, session.recorder.meter)

    async def scorer(self, model: str, engine: str) -> Engine:
        return await self._session.models.get(model, engine, None)

    @contextlib.asynccontextmanager
    async def answering_with(self, model: Resource) -> AsyncIterator[None]:
        session, before = self._session, self._session.resources["llm"]
        engine = session.engine
        if model.value != self.model:
            engine = await session.models.get(model.value, None, None)
        session.recorder.use(engine)
        await session.publish(model)
        try:
            yield
        finally:
            session.recorder.use(session.engine)
            session.resources["llm"] = before
            await session.models.release(engine)

    def _is_flat(self, group: Sequence[Trajectory]) -> bool:
        return ScoredGroup(group, self.selects, self._session.options).is_flat

    def _track_failures(self, rollouts: Sequence[Rollout]) -> None:
        self._validations.update_floor(rollouts)
        if any(each.reward is not None for each in rollouts):
            self.has_any_finished, self.last_failures = True, []
        else:
            self.last_failures = [*self.last_failures, *rollouts][-_FAILURES_KEPT:]

    def _check_selection(self, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            self._observe(trajectory)
        if self._agents_seen and not self._any_selected:
            names = ", ".join(sorted(name or "(unnamed)" for name in self._agents_seen))
            matched = any(map(self.matches, self._agents_seen))
            cause = "the setting policies" if matched else f"--agent-match {self._pattern!r}"
            hint = " (a bare HTTP client must send its name in the header AGL-Agent)" * matched
            raise UsageError(f"{cause} matches no call; names seen: {names}{hint}")

    def _observe(self, trajectory: Trajectory) -> Rollout:
        """Records the agent's prompts and names, and returns the trajectory's rollout."""
        for span in trajectory.spans:
            if span.kind == "rollout":
                self.prompts = span.attributes.get("prompts", {}) | self.prompts
        if self._pattern is None and self._session.recorder.needs_tokens:
            self._check_speakers(trajectory)
        for triplet in trajectory.triplets:
            self._agents_seen.add(triplet.agent)
            if self.selects(triplet):
                self._any_selected = True
            elif triplet.agent_reward:
                self._session.warn_once(
                    f"The calls of {triplet.agent or '(unnamed)'} are not trained, so the rewards "
                    "that name it teach nothing: return those, or name an agent that is trained."
                )
        return trajectory.rollout

    def _check_speakers(self, trajectory: Trajectory) -> None:
        """With no --agent-match or policies every call trains, and some may not be the agent's."""
        calls = [each for each in trajectory.calls if each.model_call.get("policy", "") == ""]
        heard = speakers.heard_as_user(calls)
        unnamed = [pair for pair in heard if not all(agent for agent, _ in pair)]
        if any(heard[a, b] and (b, a) in heard for a, b in unnamed):
            raise UsageError(
                "two conversations answer each other, and the model would be trained on both "
                f"sides. {speakers.ADVICE} To train both, name both, or pass --agent-match ''"
            )
        if speakers.are_several(calls) or any(heard[pair] for pair in unnamed):
            self._session.warn_once(
                "A rollout's calls come from more than one speaker, and all are trained: "
                f"--agent-match chooses among them. {speakers.ADVICE}"
            )

    def matches(self, agent: str | None) -> bool:
        return not self._pattern or (agent is not None and bool(re.search(self._pattern, agent)))
