"""What APO and GEPA share: try prompts on tasks, ask the critic, and end a step."""

import logging
import random
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from agl import AGLError, UsageError
from agl.plugin import ChatRequest, RequestError, Resource, Run, Trajectory, lessons, return_of
from agl_algorithm_apo._ladder import Ladder
from agl_algorithm_apo._lessons import starting_lists
from agl_algorithm_apo._options import TuningOptions
from agl_algorithm_apo._templates import placeholders

logger = logging.getLogger("agl")
# A step's best prompt has the step for its version. Candidates are numbered from here.
_CANDIDATES = 2**24
_FIRST_LOOK = 8  # tasks that show which prompts and agents there are


def check_tasks(train_tasks: Sequence[Any], options: TuningOptions) -> None:
    if len(train_tasks) < 2:
        raise UsageError("prompts are written from some tasks and chosen on others: give 2 or more")
    needed = len(_split_tasks(len(train_tasks), options, 0)[1])
    if options.max_rollouts and options.max_rollouts < 2 * needed:
        raise UsageError(
            f"max_rollouts cannot try two prompts on {needed} tasks: raise it, or lower race_tasks"
        )


def _split_tasks(count: int, options: TuningOptions, seed: int) -> tuple[list[int], list[int]]:
    """A prompt that quotes a task would win on it, so no task is both studied and raced on."""
    order = random.Random(f"{seed}/divide").sample(range(count), count)
    raced = min(options.race_tasks, count * 2 // 3)
    return order[raced:], order[:raced]


class Tuning:
    """Tasks are identified by their index in the training data."""

    def __init__(self, run: Run, options: TuningOptions) -> None:
        self.run = run
        self.study_tasks, self.race_tasks = _split_tasks(len(run.train_tasks), options, run.seed)
        self.step = max(run.checkpoints.steps(), default=0)
        self.saved = run.checkpoints.state(self.step) if run.checkpoints.steps() else {}
        self.spent: int = self.saved.get("spent", 0)
        self.first: dict[str, str] = self.saved.get("first", {})
        self._openings: dict[str, str] = self.saved.get("openings", {})
        self._ladder = Ladder(self.race_tasks, self.saved.get("ladder", {})) if run.judge else None
        self._validation: dict[str, float] = {}
        """The original prompt's validation metrics, held until step 0 reports them."""
        self._options = options
        self._versions: dict[int, str] = {}

    @property
    def has_lessons(self) -> bool:
        """Whether lists of lessons are tuned, and not templates."""
        return not lessons.templates(self.first)

    async def start(self) -> None:
        run, options = self.run, self._options
        about = (options.critic_engine, options.critic_endpoint)
        self._critic = await run.helper(
            options.critic or (run.model if any(about) else None), *about
        )
        if self.saved:
            for name, text in self.saved.get("best", {}).items():
                await run.publish(Resource(name, "prompt", text, self.step))
            if "best" in self.saved:  # the run may have stopped in this step's validation
                await self._validate_if_due(self.saved["is_last"])
            return
        if run.val_tasks:
            self._validation = await run.validate(0)
        ended = []
        if not lessons.templates(run.prompts):  # only a rollout shows what the agent has
            count = _FIRST_LOOK
            if options.max_rollouts:  # leave enough to score the first prompt
                count = min(count, options.max_rollouts - len(self.race_tasks))
            _check_it_works(ended := await self.roll_out({}, self.study_tasks[:count]))
        templates = lessons.templates(run.prompts)
        if unknown := set(options.prompts) - templates.keys():
            known = ", ".join(templates) or "no PromptTemplate"
            raise UsageError(f"the agent has no prompt {min(unknown)!r}; it has: {known}")
        self.first = {name: templates[name] for name in options.prompts or templates}
        for template in self.first.values():
            placeholders(template)
        if not templates:
            self.first, self._openings = starting_lists(run, ended)
            logger.info("The agent has no PromptTemplate, so its system message gets lessons.")

    def affords(self, rollouts: int) -> bool:
        return self.spent + rollouts <= (self._options.max_rollouts or float("inf"))

    async def roll_out(
        self,
        prompts: Mapping[str, str],
        indices: Sequence[int],
        temperature: float | None = None,
        times: int = 1,
    ) -> list[Trajectory]:
        """A judge compares a task's rollouts with each other, or a lone one with the incumbent."""
        run, versions = self.run, {name: self._version(text) for name, text in prompts.items()}
        for name, text in prompts.items():
            await run.propose(Resource(name, "prompt", text, versions[name]))
        tasks = {index: run.train_tasks[index] for index in indices}
        temperature = self._options.temperature if temperature is None else temperature
        against = self._ladder.opponents if self._ladder and times == 1 else None
        groups = await run.collect(self.step, tasks, times, temperature, versions, against=against)
        ended = [each for group in groups for each in group]
        await run.account(self.step, {each.rollout.id: each.rollout.reason for each in ended})
        self.spent += len(ended)
        if prompts == self.first and indices == self.race_tasks:
            _check_it_works(ended)
        return ended

    def scores(self, prompts: Mapping[str, str], ended: Sequence[Trajectory]) -> list[float | None]:
        """What these rollouts count as in a comparison of prompts. None where one failed."""
        if self._ladder:
            return [self._ladder.score(prompts, each) for each in ended]
        return [return_of(each.rollout) for each in ended]

    async def ask(self, messages: list[dict[str, str]], seed: int, must_end: bool = True) -> str:
        """Raises RequestError, also for a truncated reply: half a prompt may mean the opposite."""
        limit = self._options.critic_tokens
        request = ChatRequest(list(messages), max_tokens=limit, temperature=1.0, seed=seed)
        (choice, *_) = (await self._critic.complete(request)).choices
        if choice.finish_reason == "length" and must_end:
            raise RequestError(f"its reply was cut off at {limit} tokens: raise critic_tokens")
        return choice.message.get("content") or ""

    async def end_step(
        self, best: Mapping[str, str], metrics: dict[str, float], state: dict[str, Any], last: bool
    ) -> None:
        run, step = self.run, self.step
        for name, text in best.items():
            await run.publish(Resource(name, "prompt", text, step))
        metrics = metrics | {"rollouts_spent": self.spent}
        if not step:
            metrics |= self._validation
        await run.report(step, metrics)
        state = state | {
            "spent": self.spent,
            "first": self.first,
            "best": dict(best),
            "is_last": last,
            "openings": self._openings,
            "ladder": self._ladder.promote(best) if self._ladder else {},
        }
        prompts = {**best, **self._openings}
        with run.checkpoints.writing(step, state, model=run.model, prompts=prompts):
            pass
        await self._validate_if_due(last)

    async def _validate_if_due(self, last: bool) -> None:
        run, step = self.run, self.step
        is_periodic = step % self._options.val_every == 0 and run.can_spare_validation
        is_due = run.val_tasks and (last or is_periodic)
        if is_due and step not in run.validated_steps:
            await run.report(step, await run.validate(step))
            if last and run.validations_since_best == len(run.validated_steps) - 1 > 0:
                logger.warning(
                    "The tuned prompt is no better on the held-out tasks: raise race_tasks."
                )
        run.checkpoints.keep_only({step})

    def _version(self, text: str) -> int:
        version = _CANDIDATES + zlib.crc32(text.encode(errors="replace")) % 2**30
        while self._versions.setdefault(version, text) != text:
            version += 1
        return version


def _check_it_works(ended: Sequence[Trajectory]) -> None:
    if all(each.rollout.reward is None for each in ended):
        cause = (ended[0].rollout.error or "").strip().rpartition("\n")[2]
        raise AGLError(
            f"every rollout of the first prompt failed ({ended[0].rollout.reason}: {cause})"
        )
    if not any(each.calls for each in ended):
        raise AGLError("no call reaches the model: build the client from the `llm` parameter")
