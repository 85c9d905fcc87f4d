"""What Prometheus reads. Counts and rewards come from the store, so they outlive a restart."""

import statistics
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from agl.plugin import Filter, StoreReader, return_of
from agl.serving import RolloutStatus

_RUNS = 10
_REWARDS = 1000
_SUCCEEDED = Filter(status="succeeded")
_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, store: StoreReader) -> None:
        self._store = store
        self._registry = registry = CollectorRegistry()
        self.gateway_seconds = Histogram(
            "agl_gateway_seconds",
            "Time to answer a model call",
            registry=registry,
            buckets=_SECONDS,
        )
        self.store_seconds = Histogram(
            "agl_store_seconds",
            "Time of a store call",
            ["method"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.alerts = Counter(
            "agl_alerts", "Rollouts that used up their attempts", registry=registry
        )

    async def text(self) -> bytes:
        stored = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"agl_{name}", meaning, ["run", *labels], registry=stored)

        depth = gauge("queue_depth", "Rollouts that wait for a runner")
        rollouts = gauge("rollouts", "Rollouts by status", "status")
        collected = gauge("rollouts_collected_ratio", "Share of ended rollouts that have a reward")
        mean = gauge("reward_mean", f"Mean of the latest {_REWARDS} returns")
        variance = gauge("reward_variance", f"Variance of the latest {_REWARDS} returns")
        for run in await self._store.runs(_RUNS):
            counts = dict.fromkeys(get_args(RolloutStatus), 0) | await self._store.count(
                run, "status"
            )
            depth.labels(run).set(counts["queued"])
            for status, count in counts.items():
                rollouts.labels(run, status).set(count)
            if ended := counts["succeeded"] + counts["failed"]:
                collected.labels(run).set(counts["succeeded"] / ended)
            latest = await self._store.scan(run, _SUCCEEDED, limit=_REWARDS, backwards=True)
            if rewards := [each for each in map(return_of, latest) if each is not None]:
                average = statistics.mean(rewards)
                mean.labels(run).set(average)
                variance.labels(run).set(
                    sum((r - average) * (r - average) for r in rewards) / len(rewards)
                )
        return generate_latest(stored) + generate_latest(self._registry)
