"""Runs a batch forward and backward as packed micro-batches, each of which fits in memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from agl.plugin import EngineError, Loss, Triplet
from agl_engine_torch._learner.limits import TrainingLimits
from agl_engine_torch._learner.logprobs import Responses, Scores
from agl_engine_torch._learner.shared_prefix import SharedPrefix
from agl_engine_torch._model.image_tokens import with_reply
from agl_engine_torch._model.memory import activation_bytes_per_token, is_out_of_memory
from agl_engine_torch._model.packing import Pack, pack, shared_prefixes
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._options import LearnerOptions

T = TypeVar("T")
Reader = Callable[[SharedPrefix, Pack], Sequence[T]]
"""Runs one micro-batch, and gives a result for each of its triplets."""


class MicroBatcher:
    def __init__(self, model: SharedModel, options: LearnerOptions) -> None:
        self._runner, self._grammars, self._options = model.runner, model.grammars, options
        self._cores = model.thread.cores
        runner, chosen = model.runner, options.micro_batch_tokens
        size = activation_bytes_per_token(runner.config, runner.dtype)
        self._limits = TrainingLimits(chosen, size, model.device.memory, runner.device.type)
        self._batch_tokens = self._fitting_tokens = 0

    def backward(self, triplets: Sequence[Triplet], loss: Loss) -> dict[str, float]:
        """Leaves the loss's gradient in each weight's `grad`."""
        return self._within_memory(lambda: self._backward(triplets, loss))

    def logprobs(self, triplets: Sequence[Triplet]) -> list[list[float]]:
        def score(prefix: SharedPrefix, packed: Pack) -> list[list[float]]:
            return [logprobs.tolist() for _, logprobs, _ in self._score(prefix, packed, triplets)]

        return self._forward(triplets, score)

    def hidden_states(self, triplets: Sequence[Triplet]) -> list[torch.Tensor]:
        def read(prefix: SharedPrefix, packed: Pack) -> Sequence[torch.Tensor]:
            places = [path[-len(triplets[i].response_ids) :] for i, path in packed.paths.items()]
            states = prefix.hidden_states(packed, [place for own in places for place in own])
            return states.float().cpu().split([len(own) for own in places])

        return self._forward(triplets, read)

    @torch.no_grad()
    def _forward(self, triplets: Sequence[Triplet], read: Reader[T]) -> list[T]:
        def run() -> list[T]:
            found: dict[int, T] = {}
            for tokens, packs in self._plan(triplets):
                prefix = SharedPrefix(self._runner, tokens)
                for packed in packs:
                    found.update(zip(packed.paths, read(prefix, packed), strict=True))
            return [found[index] for index in range(len(triplets))]

        return self._within_memory(run)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """If memory runs out, starts the whole batch again with micro-batches half as large."""
        while True:
            self._batch_tokens, self._fitting_tokens = self._limits.tokens()
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside `except`, where the error no longer holds the failed pass's tensors.
            self._runner.model.zero_grad()
            if not self._limits.shrink():
                raise EngineError(
                    "one call is too long to train on in this device's memory: lower "
                    "context_length, or set quantize=4bit"
                )

    def _backward(self, triplets: Sequence[Triplet], loss: Loss) -> dict[str, float]:
        self._runner.model.zero_grad()
        total, computed = 0.0, 0
        for tokens, packs in self._plan(triplets):
            with self._checkpointing(len(tokens)):
                prefix = SharedPrefix(self._runner, tokens)
            computed += len(tokens)
            for packed in packs:
                with self._checkpointing(len(packed.tokens)):
                    terms = [loss.term(*each) for each in self._score(prefix, packed, triplets)]
                part = torch.stack(terms).sum()
                part.backward()
                total += part.item()
                computed += len(packed.tokens)
                del terms, part  # frees the logits before the next ones are made
            prefix.backward()
            del prefix
        return {"loss": total, "tokens_computed": computed}

    def _checkpointing(self, tokens: int) -> contextlib.AbstractContextManager[None]:
        share = self._options.gradient_checkpointing
        if share is None:  # recompute only as many layers as make the activations fit
            share = max(0.0, 1 - self._fitting_tokens / max(tokens, 1))
        return self._runner.gradient_checkpointing(share)

    def _plan(self, triplets: Sequence[Triplet]) -> Iterator[tuple[list[int], Iterator[Pack]]]:
        """Yields each shared prefix with the packs that follow it, under their policy's adapter."""
        for policy in dict.fromkeys(triplet.policy for triplet in triplets):
            self._runner.use_policy(policy)
            own = {index: each for index, each in enumerate(triplets) if each.policy == policy}
            prompts = {index: each.prompt_ids[:-1] for index, each in own.items()}
            rows = {i: with_reply(t.prompt_ids, t.response_ids)[:-1] for i, t in own.items()}
            if not self._runner.supports_trees:
                yield [], (Pack.of(row, index) for index, row in rows.items())
                continue
            for prefix, indices in shared_prefixes(prompts, rows, self._batch_tokens):
                yield prefix, pack({i: rows[i][len(prefix) :] for i in indices}, self._batch_tokens)

    def _score(self, prefix: SharedPrefix, packed: Pack, triplets: Sequence[Triplet]) -> Scores:
        self._cores.adjust()
        responses = Responses(packed.paths, triplets, self._grammars)
        return responses.score(self._runner, prefix.hidden_states(packed, responses.places))
