"""verl's training workers, as a learner."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path

from agl import UsageError
from agl.plugin import Learner, Loss, Triplet
from agl_algorithm_verl import _checkpoints
from agl_algorithm_verl._cluster import Cluster
from agl_algorithm_verl._rows import Row, row_of_call
from agl_algorithm_verl._sampler import VerlSampler

# The names that AGL's own algorithms, and so its diagnoses and charts, use.
_NAMES = {"actor/entropy": "entropy", "actor/grad_norm": "grad_norm", "actor/pg_loss": "loss"}
_NAMES |= {"actor/kl_loss": "kl", "critic/vf_loss": "value_loss", "logprob_gap": "logprob_gap"}


class VerlLearner(Learner):
    """Unless they have devices of their own, the servers sleep from any call here until `load`."""

    def __init__(self, cluster: Cluster, sampler: VerlSampler, base: str) -> None:
        self._cluster, self._sampler, self._base = cluster, sampler, base
        self._version = 0

    async def start(self) -> None:
        client, self._version = await self._cluster.call("start", self._cluster.config)
        self._sampler.connect(client)

    async def close(self) -> None:
        """The workers end with the cluster's job."""

    def version(self) -> int:
        return self._version

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        check_scorable(triplets)
        await self._pause_servers()
        rows = [row_of_call(index, call) for index, call in enumerate(triplets)]
        return await self._cluster.call("score", rows, triplets[0].temperature)

    async def step(
        self,
        triplets: Sequence[Triplet],
        loss: Loss,
        *,
        rate_factor: float = 1.0,
        undoable: bool = False,
    ) -> dict[str, float]:
        """At a ratio of 1, verl's policy loss has the gradient of `mean(-advantage * logprob)`."""
        value, gradients = loss.gradients(await self.logprobs(triplets))
        tokens = sum(map(len, gradients))
        rows = [
            row_of_call(index, call, [-each * tokens for each in gradient])
            for index, (call, gradient) in enumerate(zip(triplets, gradients, strict=True))
        ]
        return await self.update(rows, triplets[0].temperature, is_supervised=True) | {
            "loss": value
        }

    async def update(
        self,
        rows: list[Row],
        temperature: float,
        max_gap: float = math.inf,
        *,
        is_supervised: bool = False,
    ) -> dict[str, float]:
        """A whole step of verl's, with its own losses and critic."""
        await self._pause_servers()
        arguments = (rows, temperature, max_gap)
        metrics = await self._cluster.call("update", *arguments, is_supervised=is_supervised)
        self._version += 1
        return {_NAMES.get(name, f"verl/{name}"): value for name, value in metrics.items()}

    async def save(self, folder: Path) -> None:
        await self._pause_servers()
        await self._cluster.call("save")
        scratch = Path(self._cluster.config.trainer.default_local_dir)
        await asyncio.to_thread(_checkpoints.adopt, scratch, self._version, self._base, folder)
        await self._sampler.load(self)

    async def load(self, folder: Path) -> None:
        """verl has read it on starting."""

    async def write_weights(self, folder: Path) -> None:
        await self.save(folder)

    async def _pause_servers(self) -> None:
        if self._cluster.config.trainer.v1.trainer_mode != "separate_async":
            await self._sampler.pause()


def check_scorable(triplets: Sequence[Triplet]) -> None:
    if any(call.schema is not None for call in triplets):
        raise UsageError(
            "verl cannot train on a reply that was held to a JSON schema or a forced tool "
            "call, since it scores the reply without that constraint: use --algorithm grpo "
            "(with --set engine=vllm for speed), or leave that agent out with --agent-match"
        )
