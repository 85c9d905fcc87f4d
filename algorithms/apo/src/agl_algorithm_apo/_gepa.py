"""`--algorithm gepa`: the gepa package searches, and AGL runs its rollouts and its critic."""

import asyncio
import concurrent.futures
import importlib.util
import json
import logging
import random
import shutil
import threading
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from agl import UsageError
from agl.plugin import RequestError, Run, Standing, worst_case
from agl_algorithm_apo import _lessons, _templates, _traces
from agl_algorithm_apo._options import TuningOptions
from agl_algorithm_apo._tuning import Tuning, check_tasks

logger = logging.getLogger("agl")


class _Abort(BaseException):
    """gepa logs a critic's Exception and goes on, even if it says that the budget is spent."""


class GEPA:
    Options = TuningOptions
    needs = "text"
    propose_new_texts: Callable[..., dict[str, str]] | None = None
    """For templates, gepa's own reflection does that."""

    def __init__(self, options: TuningOptions) -> None:
        self._options = options
        self._stopped = threading.Event()
        self._returns: dict[str, list[float | None]] = {}
        """Each candidate's returns on the race's tasks."""
        self._asked = 0

    def check(self, train_tasks: Sequence[Any], val_tasks: Sequence[Any]) -> None:
        if not importlib.util.find_spec("gepa"):
            raise UsageError("--algorithm gepa needs its package: pip install gepa")
        check_tasks(train_tasks, self._options)

    async def train(self, run: Run) -> None:
        self._loop, self._tuning = asyncio.get_running_loop(), Tuning(run, self._options)
        await self._tuning.start()
        if self._tuning.has_lessons:
            self.propose_new_texts = self._edit_lessons
        self._recorded = self._tuning.step if self._tuning.saved else -1
        self._asked = self._tuning.saved.get("gepa", [0])[0]
        self._returns = self._tuning.saved.get("returns", {})
        if self._tuning.saved and self._is_over():
            return
        if not self._tuning.saved:
            shutil.rmtree(run.folder / "gepa", ignore_errors=True)
        try:
            if error := await asyncio.to_thread(self._optimize):
                raise error
        finally:
            self._stopped.set()

    def _optimize(self) -> BaseException | None:
        from gepa.api import optimize

        tuning = self._tuning
        adapter: Any = self
        try:
            optimize(
                tuning.first
                if tuning.has_lessons
                else {name: _templates.readable(text) for name, text in tuning.first.items()},
                tuning.study_tasks,
                tuning.race_tasks,
                adapter,
                reflection_lm=self._reflect,
                skip_perfect_score=False,  # a reward has no known ceiling
                stop_callbacks=self._between_steps,
                logger=types.SimpleNamespace(log=lambda text: logger.debug("%s", text)),  # type: ignore[arg-type]
                run_dir=str(tuning.run.folder / "gepa"),
                seed=tuning.run.seed,
            )
        except _Abort as abort:
            return abort.__cause__
        return None

    def evaluate(self, batch: list[int], candidate: dict[str, str], capture_traces: bool) -> Any:
        from gepa.core.adapter import EvaluationBatch

        prompts, tasks = self._prompts(candidate), list(dict.fromkeys(batch))
        ended = self._wait(self._tuning.roll_out(prompts, tasks))
        rewards, rubric = self._tuning.scores(prompts, ended), self._tuning.run.judge
        order = list(map(tasks.index, batch))
        ended, rewards = [ended[n] for n in order], [rewards[n] for n in order]
        if batch == self._tuning.race_tasks:
            self._returns[json.dumps(candidate, sort_keys=True)] = rewards
        # gepa compares plain sums, so a failure must be a little below the lowest return.
        lowest = min([self._tuning.run.lowest_return, *filter(None, rewards)])
        scores = worst_case(rewards, lowest - 1e-6 * max(1.0, -lowest))
        records = [
            {"Conversation": _traces.transcript(each), "Feedback": _traces.feedback(each, rubric)}
            for each in ended
        ]
        return EvaluationBatch(list(rewards), scores, records if capture_traces else None)

    def make_reflective_dataset(self, candidate: Any, batch: Any, names: list[str]) -> Any:
        return dict.fromkeys(names, batch.trajectories)

    def _prompts(self, candidate: Mapping[str, str]) -> dict[str, str]:
        """A candidate that lost a placeholder falls back to the original prompt."""
        if self._tuning.has_lessons:
            return dict(candidate)
        return {
            name: first
            if candidate[name] == _templates.readable(first)
            else _templates.rewritten(candidate[name], first) or first
            for name, first in self._tuning.first.items()
        }

    def _edit_lessons(
        self, candidate: dict[str, str], records: Mapping[str, Any], names: list[str]
    ) -> dict[str, str]:
        tuning, edits = self._tuning, {}
        for name in names:
            self._asked += 1
            draws = random.Random(f"{tuning.run.seed}/gepa/{self._asked}")
            attempts = [_traces.ATTEMPT.format(*each.values()) for each in records[name]]
            text = _lessons.dropped(candidate[name], draws) if draws.random() < 0.2 else None
            text = text or self._wait(
                _lessons.edited(tuning.ask, name, candidate[name], attempts, draws)
            )
            edits[name] = text or candidate[name]
        return edits

    def _reflect(self, prompt: str | list[dict[str, Any]]) -> str:
        self._asked += 1
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        seed = (self._tuning.run.seed * 10**6 + self._asked) % 2**31
        return self._wait(self._tuning.ask(messages, seed))

    def _between_steps(self, gepa_state: Any) -> bool:
        tuning, over = self._tuning, self._is_over()
        if tuning.step > self._recorded:
            candidates, own = gepa_state.program_candidates, gepa_state.prog_candidate_val_subscores
            # gepa's scores may use an outdated floor. Only old checkpoints lack our returns.
            standings = Standing.of_each(
                [
                    self._returns.get(json.dumps(each, sort_keys=True)) or list(scores.values())
                    for each, scores in zip(candidates, own, strict=True)
                ]
            )
            best = self._prompts(candidates[standings.index(top := max(standings))])
            gepa_state.save(str(tuning.run.folder / "gepa"))
            state = {"gepa": [self._asked], "returns": self._returns}
            self._wait(tuning.end_step(best, {"best_reward": top.mean}, state, over))
            self._recorded = tuning.step
        tuning.step += not over
        return over

    def _is_over(self) -> bool:
        """As in gepa itself, the step that passes max_rollouts is finished."""
        return self._tuning.step >= self._tuning.run.steps or not self._tuning.affords(1)

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not self._stopped.is_set():
            if not concurrent.futures.wait([future], 0.2).done:
                continue
            try:
                return future.result()
            except RequestError as error:
                logger.warning("The critic gave no new prompt: %s", error)
                raise
            except Exception as error:
                raise _Abort from error
        future.cancel()
        raise _Abort
