"""A store keeps rollouts, attempts, spans, resources and metrics. It has three kinds of client."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from agl._contracts.earnings import Earnings
from agl._contracts.rollouts import Attempt, Claim, Filter, Outcome, Resource, Rollout
from agl._contracts.trajectories import Span


class StoreReader(Protocol):
    """What a report or a dashboard needs. The other two clients read as well."""

    async def unfinished(self, run: str) -> int: ...

    async def rollouts(self, ids: Sequence[str]) -> list[Rollout]: ...

    async def scan(
        self,
        run: str,
        where: Filter | None = None,
        *,
        after: str | None = None,
        limit: int = 500,
        backwards: bool = False,
    ) -> list[Rollout]:
        """A page of rollouts in the order enqueued, following the one whose id is `after`."""
        ...

    async def attempts(self, rollout_id: str) -> list[Attempt]: ...

    async def spans(self, attempt_id: str, kind: str | None = None) -> list[Span]: ...

    async def count(self, run: str, by: Literal["status", "reason", "dropped"]) -> dict[str, int]:
        """The number of rollouts for each value of one field."""
        ...

    async def runs(self, limit: int) -> list[str]:
        """Run ids, starting with the run that enqueued most recently."""
        ...

    async def resource(self, run: str, name: str, version: int) -> Resource: ...

    async def image(self, digest: str) -> bytes:
        """Raises KeyError if there is none."""
        ...

    async def metrics(self, run: str) -> dict[int, dict[str, float]]:
        """Values by name for each step, in step order."""
        ...


class RunnerStore(StoreReader, Protocol):
    """What an attempt needs: its runner's calls, and the gateway's."""

    async def claim(self, run: str, runner: str, limit: int, lease: float) -> list[Claim]:
        """Start an attempt at up to `limit` queued rollouts, oldest first."""
        ...

    async def renew(self, attempt_ids: Sequence[str], lease: float) -> list[str]:
        """Extend leases, and return the attempts that are still live."""
        ...

    async def authorize(self, key: str) -> Claim | None:
        """The live attempt that this key opens."""
        ...

    async def add_spans(self, attempt_id: str, spans: Sequence[Span]) -> None:
        """Raises StaleAttemptError unless the attempt is live, or RequestError for a huge span."""
        ...

    async def put_image(self, digest: str, data: bytes) -> None:
        """Keep a file of up to 15 MB under its SHA-256, in hex. Repeating it changes nothing."""
        ...

    async def finish(self, attempt_id: str, outcome: Outcome) -> str | None:
        """Ends the attempt. If that ends the rollout, stores `earnings` and returns its id.

        Raises StaleAttemptError unless the attempt is live, or already ended this way.
        """
        ...


class TrainerStore(StoreReader, Protocol):
    """What the process that owns a run needs."""

    async def enqueue(self, rollouts: Sequence[Rollout]) -> None: ...

    async def expire(self, run: str) -> list[str]:
        """End the attempts whose lease ran out. Returns the rollouts that have no try left."""
        ...

    async def account(self, verdicts: Mapping[str, str | None]) -> None:
        """Record for each rollout id why it was left out, or None if it was trained on."""
        ...

    async def annotate(self, notes: Mapping[str, Mapping[str, Any]]) -> None:
        """For each rollout id, merge these entries into its notes."""
        ...

    async def put_earnings(self, earnings: Mapping[str, Earnings]) -> None:
        """For each rollout id, replace its `stored_earnings`, and its `reason` with theirs."""
        ...

    async def rewind(self, run: str, step: int | None) -> None:
        """Cancel unfinished rollouts.

        Given a step, also mark later steps' rollouts as interrupted, and delete their metrics.
        """
        ...

    async def put_resource(self, run: str, resource: Resource) -> None: ...

    async def put_metrics(self, run: str, step: int, values: Mapping[str, float]) -> None: ...


class Store(RunnerStore, TrainerStore, Protocol):
    """Durable state, built from its URL. A write returns once committed, and may be repeated.

    Calls raise StoreUnavailableError while the database is down, and work again once it is back.
    """

    async def open(self) -> None: ...

    async def close(self) -> None: ...
