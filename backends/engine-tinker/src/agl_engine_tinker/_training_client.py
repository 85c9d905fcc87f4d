"""Tinker's training client for one LoRA adapter, with checks on what it is sent and returns."""

import math
import secrets
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Self

import tinker
from tinker import types

from agl import AGLError
from agl.plugin import EngineError, Loss, Triplet
from agl_engine_tinker._data import for_averaging_server, weighted
from agl_engine_tinker._service import Result, Service

SCRATCH_SECONDS = 6 * 3600
"""How long the server keeps weights that are saved only to be copied."""


class TrainingClient:
    def __init__(self, service: Service, client: tinker.TrainingClient) -> None:
        self._service = service
        self._client = client
        self._sums_losses = False
        self._step_unfinished = False

    @classmethod
    async def new(cls, service: Service, model: str, rank: int, seed: int) -> Self:
        # An adapter on the output layer could not be merged into tied embeddings.
        create = service.client.create_lora_training_client_async
        call = create(model, rank=rank, seed=seed, train_unembed=False)
        return cls(service, await service.result(f"start training {model}", call))

    @classmethod
    async def restored(cls, service: Service, state: str, *, optimizer: bool) -> Self:
        """A new adapter, since Tinker loads weights only into one that has done nothing."""
        if optimizer:
            call = service.client.create_training_client_from_state_with_optimizer_async(state)
        else:
            call = service.client.create_training_client_from_state_async(state)
        action = f"load {state}, which needs the server and the account that saved it"
        return cls(service, await service.result(action, call))

    async def logprobs(self, triplets: Sequence[Triplet]) -> list[list[float]]:
        if not triplets:
            return []
        data = [weighted(each, [0.0] * len(each.response_ids)) for each in triplets]
        call = self._usable().forward(data, "cross_entropy")
        output = await self._service.result("score replies", call)
        # Tinker sums the losses and reports that sum. SkyRL's JAX backend averages, and does not.
        self._sums_losses = "loss:sum" in output.metrics
        rows = [list(map(float, each["logprobs"].data)) for each in output.loss_fn_outputs]
        if [len(row) for row in rows] != [datum.model_input.length for datum in data]:
            raise EngineError(f"{self._service.name} did not score every token that it was sent")
        return [row[len(each.prompt_ids) - 1 :] for row, each in zip(rows, triplets, strict=True)]

    async def step(
        self, triplets: Sequence[Triplet], loss: Loss, adam: types.AdamParams
    ) -> dict[str, float]:
        """The loss is differentiated here, and the server backpropagates those derivatives."""
        scores = await self.logprobs(triplets)
        total, gradients = loss.gradients(scores)
        if [len(each) for each in gradients] != [len(each) for each in scores]:
            raise AGLError("a loss must give one derivative for each token of each response")
        if not all(math.isfinite(value) for gradient in gradients for value in gradient):
            raise AGLError("a gradient is not finite, so no step was taken: lower learning_rate")
        if self._sums_losses:
            name, data = "cross_entropy", list(map(weighted, triplets, gradients))
        else:
            rows = zip(triplets, gradients, scores, strict=True)
            data = [for_averaging_server(*row, len(triplets)) for row in rows]
            name = "importance_sampling"
        client, self._step_unfinished = self._usable(), True
        # One after the other, or a backward pass that failed in part would still be applied.
        await self._service.result("compute gradients", client.forward_backward(data, name))
        stepped = await self._service.result("take a step", client.optim_step(adam))
        self._step_unfinished = False
        norms = [value for key, value in (stepped.metrics or {}).items() if "grad_norm" in key]
        return {"loss": total} | ({"grad_norm": norms[0]} if norms else {})

    async def sampling_client(self) -> tinker.SamplingClient:
        call = self._usable().save_weights_and_get_sampling_client_async()
        return await self._service.result("publish the weights", call)

    async def save_state(self, seconds: int | None = None) -> str:
        """Returns the tinker:// path of the weights and the optimizer's state."""
        call = self._usable().save_state(_new_name(), ttl_seconds=seconds)
        return (await self._service.result("save a checkpoint", call)).path

    async def download(self, file: Path) -> None:
        """Writes the adapter's files, as a tar archive."""
        client, service = self._usable(), self._service
        if service.exports_weights and (export := getattr(client, "save_weights_external", None)):
            call = _unless_unknown(export(_new_name(), SCRATCH_SECONDS))
            if exported := await service.result("export the adapter", call):
                return await service.download_files(exported.path, file)
            service.exports_weights = False
        call = client.save_weights_for_sampler(_new_name(), ttl_seconds=SCRATCH_SECONDS)
        saved = await service.result("save the adapter", call)
        await service.download_archive(saved.path, file)

    def _usable(self) -> tinker.TrainingClient:
        if self._step_unfinished:
            raise EngineError(
                f"a step on {self._service.name} was cut short, and its gradients could count "
                "twice: run the same command again, to resume from the last checkpoint"
            )
        return self._client


async def _unless_unknown(call: Awaitable[Result]) -> Result | None:
    """None if the server has no such route."""
    try:
        return await call
    except tinker.NotFoundError:
        return None


def _new_name() -> str:
    return f"agl-{secrets.token_hex(6)}"
