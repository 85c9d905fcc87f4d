"""Scores responses and takes gradient steps, one packed micro-batch at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from agl.plugin import EngineError, TokenLoss, Triplet
from agl_engine_torch._budgets import Budgets, is_out_of_memory
from agl_engine_torch._grammar import Grammars
from agl_engine_torch._image_tokens import joined
from agl_engine_torch._network import Network
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._packing import Pack, stems
from agl_engine_torch._scoring import Responses, Scored
from agl_engine_torch._stem import Stem

T = TypeVar("T")


class Learner:
    def __init__(
        self, network: Network, grammars: Grammars, options: TorchOptions, budgets: Budgets
    ) -> None:
        self._budgets = budgets
        self._pass_tokens = self._kept_tokens = 0
        self._network = network
        self._grammars = grammars
        self._options = options
        # LoRA's come first: earlier releases trained only those, and moments go by number.
        named = sorted(network.model.named_parameters(), key=lambda each: "lora_" not in each[0])
        self.weights = [weight for _, weight in named if weight.requires_grad]
        self._reference: list[torch.Tensor] | None = None
        self.rate_factor = 1.0

    @functools.cached_property
    def _optimizer(self) -> torch.optim.AdamW:
        """Made at the first step, since a model that only scores has no weights to train."""
        options = self._options
        return torch.optim.AdamW(
            self.weights, options.rate, weight_decay=options.weight_decay, foreach=options.lora
        )

    def keep_reference(self) -> None:
        self._reference = [weight.detach().clone() for weight in self.weights]

    def accumulate(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        return self._within_memory(lambda: self._accumulate(triplets, loss))

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights, self._options.max_grad_norm)
        if not norm.isfinite():
            raise EngineError(
                "the gradient is not finite, so no step was taken: lower learning_rate"
            )
        self._optimizer.param_groups[0]["lr"] = self._options.rate * self.rate_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    @torch.no_grad()
    def logprobs(self, triplets: Sequence[Triplet], *, reference: bool) -> list[list[float]]:
        def score() -> dict[int, list[float]]:
            return {
                index: logprobs.tolist()
                for stem, packed in self._passes(triplets)
                for index, logprobs, _ in self._score(stem, packed, triplets)
            }

        with self._reference_weights() if reference else contextlib.nullcontext():
            scores = self._within_memory(score)
        return [scores[index] for index in range(len(triplets))]

    @torch.no_grad()
    def states(self, triplets: Sequence[Triplet]) -> list[torch.Tensor]:
        def read() -> dict[int, torch.Tensor]:
            found: dict[int, torch.Tensor] = {}
            for stem, packed in self._passes(triplets):
                lengths = [len(triplets[index].response_ids) for index in packed.paths]
                paths = zip(packed.paths.values(), lengths, strict=True)
                wanted = [place for path, length in paths for place in path[-length:]]
                states = self._network.pack_states(packed, wanted, stem.length, stem.before)
                found.update(zip(packed.paths, states.float().cpu().split(lengths), strict=True))
            return found

        found = self._within_memory(read)
        return [found[index] for index in range(len(triplets))]

    def optimizer_state(self) -> dict[Any, Any]:
        return self._optimizer.state_dict()["state"]

    def restore_optimizer(self, state: dict[Any, Any]) -> None:
        # The moments come from the checkpoint, and the learning rate from today's settings.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Starts again with half as much in a pass: part of a gradient may be in already."""
        while True:
            self._pass_tokens, self._kept_tokens = self._budgets.training_tokens()
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Out here, where the error no longer holds the pass's tensors.
            self._network.model.zero_grad()
            if not self._budgets.shrink_training():
                raise EngineError(
                    "one call is too long to train on in this device's memory: lower "
                    "context_length, or set quantize=4bit"
                )

    def _accumulate(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        self._optimizer.zero_grad()
        total, computed = 0.0, 0
        for shared, packs in self._plans(triplets):
            with self._saving_memory(len(shared)):
                stem = Stem(self._network, shared)
            computed += len(shared)
            for packed in packs:
                with self._saving_memory(len(packed.tokens)):
                    losses = [loss(*each) for each in self._score(stem, packed, triplets)]
                part = torch.stack(losses).sum()
                part.backward()
                total += part.item()
                computed += len(packed.tokens)
                del losses, part  # with them go the logits, before the next ones are made
            stem.backward()
            del stem
        return {"loss": total, "tokens_computed": computed}

    @contextlib.contextmanager
    def _reference_weights(self) -> Iterator[None]:
        if self._reference is None:
            raise EngineError("no reference weights were kept: call keep_reference before training")
        current = [weight.data for weight in self.weights]
        for weight, data in zip(self.weights, self._reference, strict=True):
            weight.data = data
        try:
            yield
        finally:
            for weight, data in zip(self.weights, current, strict=True):
                weight.data = data

    def _saving_memory(self, tokens: int) -> contextlib.AbstractContextManager[None]:
        share = self._options.gradient_checkpointing
        if share is None:  # only as many layers as bring its memory down to the budget's
            share = max(0.0, 1 - self._kept_tokens / max(tokens, 1))
        return self._network.recomputing(share)

    def _plans(self, triplets: Sequence[Triplet]) -> Iterator[tuple[list[int], Iterator[Pack]]]:
        """Policy by policy: tokens that start many prompts, and packs of what follows them."""
        for policy in dict.fromkeys(triplet.policy for triplet in triplets):
            self._network.use(policy)
            own = {index: each for index, each in enumerate(triplets) if each.policy == policy}
            prompts = {index: each.prompt_ids[:-1] for index, each in own.items()}
            rows = {i: joined(each.prompt_ids, each.response_ids)[:-1] for i, each in own.items()}
            budget, in_trees = self._pass_tokens, self._network.takes_trees
            for stem, indices in stems(prompts, rows, budget) if in_trees else [([], list(own))]:
                yield stem, self._network.packs({i: rows[i][len(stem) :] for i in indices}, budget)

    def _passes(self, triplets: Sequence[Triplet]) -> Iterator[tuple[Stem, Pack]]:
        for shared, packs in self._plans(triplets):
            stem = Stem(self._network, shared)
            yield from ((stem, packed) for packed in packs)

    def _score(self, stem: Stem, packed: Pack, triplets: Sequence[Triplet]) -> Iterator[Scored]:
        responses = Responses(packed.paths, triplets, self._grammars)
        states = self._network.pack_states(packed, responses.places, stem.length, stem.before)
        return responses.score(self._network, states)
