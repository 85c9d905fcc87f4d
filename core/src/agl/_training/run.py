"""The `Run` that an algorithm is given."""

import contextlib
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from agl._contracts.algorithm import Run
from agl._contracts.capabilities import Encodes
from agl._contracts.chat import Message
from agl._contracts.engine import Engine
from agl._contracts.errors import AGLError, UsageError
from agl._contracts.logger import Listener
from agl._contracts.returns import return_of, returns, worst_case
from agl._contracts.rollouts import Resource, Rollout, Task
from agl._contracts.trajectories import Trajectory, Triplet
from agl._gateway.given_replies import GivenReplies
from agl._gateway.helper_models import Metered
from agl._reports.diagnosis import Watch
from agl._reports.scores import commonest_failure, standard_error
from agl._reports.step_metrics import Tally, is_equal
from agl._training.session import Session


class TrainingRun(Run):
    def __init__(
        self,
        session: Session,
        train_tasks: list[Task],
        val_tasks: list[Task],
        listeners: Sequence[Listener] = (),
    ) -> None:
        self.train_tasks = train_tasks
        self.val_tasks = val_tasks
        self.engine = session.engine
        self.model = session.options.model
        self.steps = session.options.steps
        self.seed = session.options.seed
        self.success_reward = session.options.success_reward
        self.folder = session.folder.path
        self.checkpoints = session.folder.checkpoints
        self.prompts: dict[str, str] = dict(session.folder.record.get("prompts", {}))
        self.request_defaults = session.options.request_defaults
        self._session = session
        self._watch = Watch(session.store, session.folder.id)
        self._listeners = listeners
        self._pattern = session.options.agent_match
        self._agents_seen: set[str | None] = set()
        self._any_selected = False
        self._tally = Tally(session.options, self.success_reward)
        self._lowest = 0.0

    async def collect(
        self,
        step: int,
        tasks: Sequence[Task] | Mapping[int, Task],
        group_size: int,
        temperature: float | None,
        resources: Mapping[str, int] | None = None,
        *,
        probe: int | None = None,
    ) -> list[list[Trajectory]]:
        session = self._session
        numbered = tasks if isinstance(tasks, Mapping) else dict(enumerate(tasks))
        first = min(probe, group_size) if probe and not session.options.rewards else group_size
        groups = await session.roll_out(numbered, step, range(first), temperature, resources)
        if first < group_size:
            pairs = zip(numbered, groups, strict=True)
            varied = {n: group for n, group in pairs if not is_equal(group, session.options)}
            again, rest = {n: numbered[n] for n in varied}, range(first, group_size)
            more = await session.roll_out(again, step, rest, temperature, resources)
            for group, others in zip(varied.values(), more, strict=True):
                group += others
        for group in groups:
            self._tally.add(group)
        self._check_selection(itertools.chain(*groups))
        return [await session.rewards.hold_for_review(group) for group in groups]

    async def demonstrate(
        self, step: int, tasks: Mapping[int, tuple[Task, Sequence[Message]]]
    ) -> list[Trajectory]:
        if not isinstance(engine := self.engine, Encodes):
            raise UsageError(f"{type(engine).__name__} cannot imitate a reply: use engine=torch")
        given = {n: GivenReplies(each, engine, self.selects) for n, (_, each) in tasks.items()}
        numbered = {number: task for number, (task, _) in tasks.items()}
        groups = await self._session.roll_out(numbered, step, range(1), 0.0, given=given)
        self._check_selection(trajectories := [each for (each,) in groups])
        return trajectories

    async def reviewed(self) -> list[list[Trajectory]]:
        return await self._session.rewards.reviewed()

    async def validate(self, step: int) -> dict[str, float]:
        session = self._session
        rollouts = await session.measure(self.val_tasks, "val", step, self._note)
        if session.recorder.failure:
            raise session.recorder.failure
        # The floor never rises, or a policy would gain by looping on its worst tasks.
        history = await session.store.metrics(session.folder.id)
        lows = [*map(return_of, rollouts), *(each.get("val_lowest") for each in history.values())]
        self._lowest = min([self._lowest, *worst_case(lows)])
        values = returns(rollouts, session.options, self._lowest)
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
        return triplet.policy is not None and self._matches(triplet.agent)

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
        metrics, self._tally = (
            {**self._tally.metrics(), **spent, **metrics},
            Tally(self._session.options, self.success_reward),
        )
        await self._session.store.put_metrics(self._session.folder.id, step, metrics)
        self._session.progress.step_done(step, metrics)
        await self._watch.note(step, metrics)
        for listener in self._listeners:
            listener(step, metrics)

    async def propose(self, resource: Resource) -> None:
        await self._session.store.put_resource(self._session.folder.id, resource)

    async def publish(self, resource: Resource) -> None:
        await self._session.publish(resource)

    async def helper(
        self, model: str | None = None, engine: str | None = None, endpoint: str | None = None
    ) -> Metered:
        session = self._session
        chosen = await session.models.get(model, engine, endpoint) if model else session.engine
        return Metered(chosen, session.recorder.meter)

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

    def _check_selection(self, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            self._note(trajectory)
        if self._agents_seen and not self._any_selected:
            names = ", ".join(sorted(name or "(unnamed)" for name in self._agents_seen))
            matched = any(map(self._matches, self._agents_seen))
            cause = "the setting policies" if matched else f"--agent-match {self._pattern!r}"
            hint = " (a bare HTTP client must send its name in the header AGL-Agent)" * matched
            raise UsageError(f"{cause} matches no call; names seen: {names}{hint}")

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
                self._session.warn_once(
                    f"The calls of {triplet.agent or '(unnamed)'} are not trained, so the rewards "
                    "that they get teach nothing: return those, or name an agent that is trained."
                )
        return trajectory.rollout

    def _matches(self, agent: str | None) -> bool:
        return not self._pattern or (agent is not None and bool(re.search(self._pattern, agent)))
