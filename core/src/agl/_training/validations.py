"""A run's validations, all scored with one floor, and which of its checkpoints is best."""

from collections.abc import Iterable, Mapping

from agl._contracts.options import ScoreOptions
from agl._contracts.returns import Standing, return_of, score_floor
from agl._contracts.rollouts import Rollout
from agl._contracts.store import TrainerStore
from agl._reports.comparison import compared, validation_at
from agl._reports.scores import lowest_return, standings, validation_metrics
from agl._storage.run_folder import RunFolder


class Validations:
    def __init__(self, store: TrainerStore, folder: RunFolder, options: ScoreOptions) -> None:
        self.floor = 0.0
        """What a failure counts as: the lower of 0 and the lowest return seen."""
        self._store = store
        self._folder = folder
        self._options = options
        self._metrics: dict[int, Mapping[str, float]] = {}
        self._floors: dict[int, float] = {}
        """The floor that each validation was last scored with."""
        self._judged: list[int] | None = None

    @property
    def steps(self) -> list[int]:
        return list(self._metrics)

    @property
    def since_best(self) -> int:
        ranking = _best_first(standings(self._metrics))
        return sum(step > ranking[0] for step in ranking)

    async def restore(self) -> None:
        """Scores the stored ones again: the run may have been rewound, or its settings changed."""
        history = await self._store.metrics(self._folder.id)
        self.floor = lowest_return(history)
        self._metrics = {step: history[step] for step in standings(history)}
        await self.rescore()

    def update_floor(self, rollouts: Iterable[Rollout]) -> None:
        self.floor = score_floor(map(return_of, rollouts), self.floor)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._metrics[step], self._floors[step] = metrics, metrics.get("val_lowest", self.floor)

    async def rescore(self) -> dict[int, dict[str, float]]:
        """If the floor has fallen, applies it to every validation. Returns those that changed."""
        run, revised = self._folder.id, {}
        for step, old in self._metrics.items():
            if old.get("val_failed") != 0 and self._floors.get(step) != self.floor:
                rollouts = await validation_at(self._store, run, step)
                revised[step] = validation_metrics(rollouts, self._options, self.floor)
                await self._store.put_metrics(run, step, revised[step])
                self._floors[step] = self.floor
        self._metrics |= {step: {**self._metrics[step], **new} for step, new in revised.items()}
        ranking = self._rank()
        if revised or self._judged != self.steps:
            self._judged = self.steps
            await self._judge_latest(ranking)
        return revised

    async def _judge_latest(self, ranking: list[int]) -> None:
        """Records whether the last validation was clearly worse than the best or the first."""
        run, loss = self._folder.id, None
        if ranking and ranking[0] != (last := max(ranking)):
            latest = await validation_at(self._store, run, last)
            for step in dict.fromkeys((ranking[0], min(ranking))):
                earlier = await validation_at(self._store, run, step)
                change = compared(earlier, latest, self._options, self.floor).change
                if change and change.high < 0:
                    loss = {"step": last, "against": step, **vars(change)}
                    break
        if loss != self._folder.record.get("latest_loss"):
            self._folder.update(latest_loss=loss)

    def _rank(self) -> list[int]:
        found = standings(self._metrics)
        if (ranking := _best_first(found)) != self._folder.record.get("best_first", []):
            self._folder.update(best_first=ranking)
        # A lower floor would favour fewer failures, so each of these may yet be the best.
        contenders, fewest = set(), float("inf")
        for step in ranking:
            if found[step].failures < fewest:
                fewest = found[step].failures
                contenders.add(step)
        self._folder.checkpoints.always_kept = contenders - {0}
        return ranking


def _best_first(found: Mapping[int, Standing]) -> list[int]:
    """The earlier one wins a tie."""
    return sorted(sorted(found), key=found.__getitem__, reverse=True)
