"""An algorithm asks a run for rollouts, reads their triplets, and publishes better resources."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from agl._contracts.chat import Message
from agl._contracts.engine import Engine, Helper
from agl._contracts.rollouts import Resource, Task
from agl._contracts.trajectories import Trajectory, Triplet


class SavedSteps(Protocol):
    """A run's checkpoints: one folder for each saved step. Each appears whole or not at all."""

    def folder(self, step: int) -> Path: ...

    def steps(self) -> list[int]: ...

    def state(self, step: int) -> dict[str, Any]: ...

    def writing(
        self,
        step: int,
        state: dict[str, Any],
        *,
        model: str | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> AbstractContextManager[Path]:
        """Yield a folder to fill. It becomes the step's checkpoint, with `state`, on success.

        One that holds no weights names its `model`. With `--model RUN`, the agent gets `prompts`.
        """
        ...

    def keep_only(self, steps: set[int]) -> None:
        """Removes the others, but for any whose validation is or may become the best."""
        ...


class Run(Protocol):
    """One training run, as its algorithm sees it. Steps count from 1; step 0 is before training."""

    train_tasks: list[Task]
    val_tasks: list[Task]
    engine: Engine
    model: str
    steps: int
    """With the setting `minutes`, each `report` plans it afresh."""
    seed: int
    success_reward: float
    folder: Path
    checkpoints: SavedSteps
    prompts: dict[str, str]
    """The agent's prompts at the start, by parameter. Complete after the first rollout."""
    judge: str | None
    """The setting `judge`. With it, a reward says only how a rollout did against others."""
    request_defaults: dict[str, Any]
    """The `extra` fields that the run's settings add to the agent's calls."""
    given: frozenset[str]
    """The settings that the user gave, before a resume too. The others have their defaults."""
    step_seconds: float | None
    """With the setting `minutes`, how long a step may take if the run is to have enough of them."""

    @property
    def lowest_return(self) -> float:
        """The lower of 0 and the lowest return so far: what a failure counts as in a mean."""
        ...

    @property
    def validated_steps(self) -> list[int]:
        """Those whose validation was reported, before a resume too."""
        ...

    @property
    def validations_since_best(self) -> int: ...

    @property
    def can_spare_validation(self) -> bool:
        """False if the setting `minutes` leaves time only for the validation at the end."""
        ...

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
        """Run each task `group_size` times, and return one group for each.

        Several calls may be under way at once: give each its tasks by group number, which with
        the step seeds the sampling. `resources` picks versions other than the published ones.
        A group ends after `probe` rollouts if their rewards are equal, unless the setting
        `rewards` is in use: its parts may need the whole group.

        A `judge` compares a group's rollouts with each other, or with the rollout whose id
        `against` has for that group: 1 is a win, and 0 a loss. A tie scores 0.5, as does a rollout
        whose opponent failed or is not given.
        """
        ...

    async def demonstrate(
        self, step: int, tasks: Mapping[int, tuple[Task, Sequence[Message]]]
    ) -> list[Trajectory]:
        """Run each task once, with these replies in turn for the calls that the run `selects`.

        Their triplets have no `logprobs`. The model answers any other call, greedily. It needs an
        engine that `Renders`. These rollouts count in none of the step's metrics.
        """
        ...

    async def reviewed(self) -> list[list[Trajectory]]:
        """Earlier groups that were held for human scores, and now have them all."""
        ...

    async def validate(self, step: int) -> dict[str, float]:
        """Run the validation tasks once, and return the metrics to report.

        Save the step first. The run then keeps its checkpoint for as long as it may be the best.
        """
        ...

    def validation_rollouts(self, step: int) -> AsyncIterator[Trajectory]:
        """Those of this step's validation."""
        ...

    def selects(self, triplet: Triplet) -> bool:
        """Whether this call may be trained on: it fits `--agent-match`, and is not frozen."""
        ...

    def matches(self, agent: str | None) -> bool:
        """Whether this name fits `--agent-match`."""
        ...

    async def account(
        self,
        step: int,
        verdicts: Mapping[str, str | None],
        advantages: Iterable[tuple[Triplet, float]] = (),
    ) -> None:
        """Record for each rollout id why it was left out, or None if this step trained on it."""
        ...

    async def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Store and show a step's metrics, with those of the groups collected since the last.

        Call it before the step's checkpoint, and once more with its validation's metrics.
        """
        ...

    async def propose(self, resource: Resource) -> None:
        """Store a version, for `collect` to try."""
        ...

    async def publish(self, resource: Resource) -> None:
        """Make this the version that new rollouts use."""
        ...

    async def helper(
        self, model: str | None = None, engine: str | None = None, endpoint: str | None = None
    ) -> Helper:
        """A model to `complete` the algorithm's own requests. By default it is the run's."""
        ...

    async def scorer(self, model: str, engine: str) -> Engine:
        """Another model's own engine, started and not for training. The run closes it."""
        ...

    def answering_with(self, model: Resource) -> AbstractAsyncContextManager[None]:
        """Inside, another model on the same kind of engine answers the agent."""
        ...


class Algorithm(Protocol):
    """Improves resources. Built as `Algorithm(options)`.

    One that trains on `Run.reviewed` sets `takes_reviews = True`. One that reads `Run.steps` only
    once sets `follows_steps = False`, and `--minutes` is then refused. One whose training rows are
    not tasks for the agent sets `trains_on_tasks = False`, so that none are held out.
    """

    needs: ClassVar[Literal["text", "tokens", "gradients"]]
    """What the engine must provide. Each includes those before it."""

    def check(self, train_tasks: Sequence[Task], val_tasks: Sequence[Task]) -> None:
        """Raise UsageError if the settings do not suit the data. No model has loaded yet."""
        ...

    async def train(self, run: Run) -> None: ...
