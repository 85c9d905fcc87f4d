"""Runs a batch forward and backward as packed micro-batches, each of which fits in memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from agl.plugin import EngineError, Loss, Triplet
from agl_engine_torch._learner.limits import TrainingLimits
from agl_engine_torch._learner.logprobs import Responses, Scored
from agl_engine_torch._learner.shared_prefix import SharedPrefix
from agl_engine_torch._model.image_tokens import with_reply
from agl_engine_torch._model.memory import activation_bytes_per_token, is_out_of_memory
from agl_engine_torch._model.packing import Pack, pack, shared_prefixes
from agl_engine_torch._model.shared import SharedModel
from agl_engine_torch._options import LearnerOptions

T = TypeVar("T")


class MicroBatcher:
    def __init__(self, model: SharedModel, options: LearnerOptions) -> None:
        self._runner, self._grammars, self._options = model.runner, model.grammars, options
        self._limits = TrainingLimits(
            options.micro_batch_tokens,
            activation_bytes_per_token(model.runner.config, model.runner.dtype),
            model.device.memory,
            on_cpu=model.runner.device.type == "cpu",
        )
        self._batch_tokens = self._fitting_tokens = 0

    def backward(self, triplets: Sequence[Triplet], loss: Loss) -> dict[str, float]:
        """Leaves the loss's gradient in each weight's `grad`."""
        return self._within_memory(lambda: self._backward(triplets, loss))

    @torch.no_grad()
    def logprobs(self, triplets: Sequence[Triplet]) -> list[list[float]]:
        def score() -> dict[int, list[float]]:
            return {
                index: logprobs.tolist()
                for prefix, packed in self._micro_batches(triplets)
                for index, logprobs, _ in self._score(prefix, packed, triplets)
            }

        scores = self._within_memory(score)
        return [scores[index] for index in range(len(triplets))]

    @torch.no_grad()
    def hidden_states(self, triplets: Sequence[Triplet]) -> list[torch.Tensor]:
        def read() -> dict[int, torch.Tensor]:
            found: dict[int, torch.Tensor] = {}
            for prefix, packed in self._micro_batches(triplets):
                lengths = [len(triplets[index].response_ids) for index in packed.paths]
                paths = zip(packed.paths.values(), lengths, strict=True)
                wanted = [place for path, length in paths for place in path[-length:]]
                states = prefix.hidden_states(packed, wanted)
                found.update(zip(packed.paths, states.float().cpu().split(lengths), strict=True))
            return found

        found = self._within_memory(read)
        return [found[index] for index in range(len(triplets))]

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

    def _micro_batches(self, triplets: Sequence[Triplet]) -> Iterator[tuple[SharedPrefix, Pack]]:
        for tokens, packs in self._plan(triplets):
            prefix = SharedPrefix(self._runner, tokens)
            yield from ((prefix, packed) for packed in packs)

    def _score(
        self, prefix: SharedPrefix, packed: Pack, triplets: Sequence[Triplet]
    ) -> Iterator[Scored]:
        responses = Responses(packed.paths, triplets, self._grammars)
        return responses.score(self._runner, prefix.hidden_states(packed, responses.places))
