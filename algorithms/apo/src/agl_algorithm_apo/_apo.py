"""APO: a beam search over prompts. A critic rewrites them, and good rollouts become examples."""

import asyncio
import dataclasses
import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from agl import UsageError
from agl.plugin import Run, Trajectory, are_equal, reaches, return_of, worst_case
from agl_algorithm_apo import _critic, _lessons, _traces
from agl_algorithm_apo._options import APOOptions
from agl_algorithm_apo._race import Candidate, led, race, standings
from agl_algorithm_apo._templates import Example
from agl_algorithm_apo._tuning import Tuning, check_tasks

_WORST, _KEPT, _MOST_BATCHES = 3, 200, 4


class APO:
    Options = APOOptions
    needs = "text"

    def __init__(self, options: APOOptions) -> None:
        self._options = options

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        check_tasks(train_tasks, self._options)
        if not (self._options.rewrites or self._options.example_sets):
            raise UsageError("rewrites and example_sets are both 0, so there is nothing to try")

    async def train(self, run: Run) -> None:
        tuning = self._tuning = Tuning(run, self._options)
        await tuning.start()
        self._beam = [Candidate(**each) for each in tuning.saved.get("beam", [])]
        # For each prompt, (a reward, what was asked, the reply) of the best rollouts so far.
        self._good: dict[str, list[Any]] = tuning.saved.get("good", {})
        self._tried: list[dict[str, str]] = tuning.saved.get("tried", [tuning.first])
        self._studied: int = tuning.saved.get("studied", 0)
        self._example_sets = 0 if tuning.has_lessons else self._options.example_sets
        if not (self._options.rewrites or self._example_sets):
            raise UsageError("lessons need the critic, so rewrites must be 1 or more")
        if not self._beam:
            self._beam.append(Candidate(tuning.first))
            await self._try_on(self._beam[0], len(tuning.race_tasks))
            await self._end_step(0)
        while not self._is_over():
            tuning.step += 1
            await self._end_step(await self._step())

    def _is_over(self) -> bool:
        tuning = self._tuning
        one_more = len(tuning.race_tasks) + self._options.tasks_per_step
        return tuning.step >= tuning.run.steps or not tuning.affords(one_more)

    async def _step(self) -> int:
        tuning, options = self._tuning, self._options
        draws = random.Random(f"{tuning.run.seed}/apo/{tuning.step}")
        parent = self._beam[(tuning.step - 1) % len(self._beam)]
        studied = await self._study(parent)
        proposed = [self._with_examples(parent, draws) for _ in range(self._example_sets)]
        if tuning.has_lessons:
            proposed += self._without_critic(parent, studied, draws)
        rewrites = [self._rewritten(parent, studied, draws) for _ in range(options.rewrites)]
        challengers = []
        for candidate in filter(None, [*proposed, *await asyncio.gather(*rewrites)]):
            if candidate.prompts not in self._tried:
                self._tried.append(candidate.prompts)
                challengers.append(candidate)
        finishers = await race(challengers, self._beam[0], options.tasks_per_step, self._try_on)
        self._beam = led(self._beam[0], [*self._beam[1:], *finishers])[: options.beam_width]
        return len(challengers)

    async def _study(self, parent: Candidate) -> list[Trajectory]:
        """Rolls out the parent on study tasks: up to four batches, until enough have succeeded."""
        tuning, options, studied = self._tuning, self._options, []
        times = 2 if tuning.run.judge else 1  # a judge can only say which of two is worse
        pool = tuning.study_tasks
        size = min(max(1, options.tasks_per_step // times), len(pool))
        for _ in range(min(_MOST_BATCHES, len(pool) // size)):
            indices = [pool[(self._studied + n) % len(pool)] for n in range(size)]
            self._studied += size
            ended = await tuning.roll_out(parent.prompts, indices, options.study_temperature, times)
            studied += ended
            if not self._example_sets:
                break
            self._remember(parent, ended)
            enough = max(map(len, self._good.values())) >= options.max_examples
            if enough or not tuning.affords(len(ended) + 2 * len(parent.rewards)):
                break
        return studied

    def _remember(self, parent: Candidate, studied: Sequence[Trajectory]) -> None:
        raced = [reward for reward in parent.rewards if reward is not None]
        # If all rewards are equal they may all be wrong, so an example then needs a positive one.
        threshold = fmean(raced) if raced and not are_equal(raced) else min([0.0, *raced])
        threshold = 0.5 if self._tuning.run.judge else threshold  # it must have won
        for name, template in parent.prompts.items():
            good = self._good.setdefault(name, [])
            for each in studied:
                reward, example = return_of(each.rollout), _traces.example(each, template)
                if example and reward is not None and not reaches(threshold, reward):
                    good[:] = [old for old in good if old[1] != example[0]] + [[reward, *example]]
            good[:] = sorted(reversed(good), key=lambda each: -each[0])[:_KEPT]

    def _with_examples(self, parent: Candidate, draws: random.Random) -> Candidate | None:
        if not (names := [name for name, good in self._good.items() if good]):
            return None
        name, most = draws.choice(names), self._options.max_examples
        good = self._good[name]
        threshold = good[min(len(good), 2 * most) - 1][0]
        pool = [(asked, reply) for reward, asked, reply in good if reward >= threshold]
        draws.shuffle(pool)
        # Different replies first: a model copies a reply that it sees again and again.
        distinct: dict[str, Example] = {reply.strip().lower(): (q, reply) for q, reply in pool}
        chosen = list(dict.fromkeys([*distinct.values(), *pool]))[:most]
        draws.shuffle(chosen)
        return Candidate(parent.templates, parent.examples | {name: chosen})

    def _without_critic(
        self, parent: Candidate, studied: Sequence[Trajectory], draws: random.Random
    ) -> list[Candidate]:
        name = draws.choice(list(parent.templates))
        returns = worst_case([return_of(each.rollout) for each in studied])
        mean = fmean(returns)
        poor = {
            each.rollout.group: said
            for each, value in zip(studied, returns, strict=True)
            if reaches(mean, value) and (said := _traces.emitted_feedback(each))
        }
        old, rubric = parent.templates[name], self._tuning.run.judge
        texts = [_lessons.dropped(old, draws), *_lessons.quoted(old, rubric, list(poor.values()))]
        return [Candidate(parent.templates | {name: text}) for text in texts if text]

    async def _rewritten(
        self, parent: Candidate, studied: Sequence[Trajectory], draws: random.Random
    ) -> Candidate | None:
        name, seed = draws.choice(list(parent.templates)), draws.getrandbits(31)
        shuffled = draws.sample(studied, len(studied))
        worst = sorted(shuffled, key=lambda t: (t.rollout.reward is not None, return_of(t.rollout)))
        tuning, old = self._tuning, parent.templates[name]
        attempts = [_traces.attempt(each, tuning.run.judge) for each in worst]
        if tuning.has_lessons:  # the best attempt shows what the worst ones lack
            shown = [*attempts[:_WORST], *attempts[_WORST:][-1:]]
            text = await _lessons.edited(tuning.ask, name, old, shown, random.Random(seed))
        else:
            text = await _critic.rewrite(tuning.ask, old, attempts[:_WORST], seed)
        return Candidate(parent.templates | {name: text}, parent.examples) if text else None

    async def _try_on(self, candidate: Candidate, size: int) -> None:
        tuning, done = self._tuning, len(candidate.rewards)
        if tuning.affords(len(tuning.race_tasks) - done):  # or it could never finish
            ended = await tuning.roll_out(candidate.prompts, tuning.race_tasks[done:size])
            candidate.rewards += tuning.scores(candidate.prompts, ended)

    async def _end_step(self, challengers: int) -> None:
        beam = [dataclasses.asdict(each) for each in self._beam]
        state = {
            "beam": beam,
            "good": self._good,
            "tried": self._tried[-_KEPT:],
            "studied": self._studied,
        }
        metrics = {
            "best_reward": round(standings(self._beam)[0].mean, 8),
            "candidates": challengers,
        }
        await self._tuning.end_step(self._beam[0].prompts, metrics, state, self._is_over())
