"""Scores responses and takes gradient steps, one packed micro-batch at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from agl.plugin import EngineError, TokenLoss, Triplet
from agl_engine_torch._grammar import Grammars
from agl_engine_torch._network import Network
from agl_engine_torch._options import TorchOptions
from agl_engine_torch._packing import Pack, stems
from agl_engine_torch._stem import Stem

# A triplet's index, its response's log-probabilities, and the entropy at each of them.
Scored = tuple[int, torch.Tensor, torch.Tensor]


class Learner:
    def __init__(self, network: Network, grammars: Grammars, options: TorchOptions) -> None:
        self._network = network
        self._grammars = grammars
        self._options = options
        self.weights = [p for p in network.model.parameters() if p.requires_grad]
        self._reference: list[torch.Tensor] | None = None
        self._optimizer = torch.optim.AdamW(
            self.weights, options.rate, weight_decay=options.weight_decay, foreach=options.lora
        )

    def keep_reference(self) -> None:
        self._reference = [weight.detach().clone() for weight in self.weights]

    def accumulate(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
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

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights, self._options.max_grad_norm)
        if not norm.isfinite():
            raise EngineError(
                "the gradient is not finite, so no step was taken: lower learning_rate"
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    @torch.no_grad()
    def logprobs(self, triplets: Sequence[Triplet], *, reference: bool) -> list[list[float]]:
        with self._reference_weights() if reference else contextlib.nullcontext():
            scores = {
                index: logprobs.tolist()
                for stem, packed in self._passes(triplets)
                for index, logprobs, _ in self._score(stem, packed, triplets)
            }
        return [scores[index] for index in range(len(triplets))]

    @torch.no_grad()
    def states(self, triplets: Sequence[Triplet]) -> list[torch.Tensor]:
        found: dict[int, torch.Tensor] = {}
        for stem, packed in self._passes(triplets):
            states = self._network.pack_states(packed, stem.length, stem.before).float().cpu()
            for index, path in packed.paths.items():
                found[index] = states[path[-len(triplets[index].response_ids) :]]
        return [found[index] for index in range(len(triplets))]

    def optimizer_state(self) -> dict[Any, Any]:
        return self._optimizer.state_dict()["state"]

    def restore_optimizer(self, state: dict[Any, Any]) -> None:
        # The moments come from the checkpoint, and the learning rate from today's settings.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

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
            share = max(0.0, 1 - self._options.micro_batch_tokens / max(tokens, 1))
        return self._network.recomputing(share)

    def _plans(self, triplets: Sequence[Triplet]) -> Iterator[tuple[list[int], Iterator[Pack]]]:
        """Policy by policy: tokens that start many prompts, and packs of what follows them."""
        for policy in dict.fromkeys(triplet.policy for triplet in triplets):
            self._network.use(policy)
            own = {index: each for index, each in enumerate(triplets) if each.policy == policy}
            prompts = {index: each.prompt_ids[:-1] for index, each in own.items()}
            rows = {i: (each.prompt_ids + each.response_ids)[:-1] for i, each in own.items()}
            budget, in_trees = self._options.micro_batch_tokens, self._network.takes_trees
            for stem, indices in stems(prompts, rows, budget) if in_trees else [([], list(own))]:
                yield stem, self._network.packs({i: rows[i][len(stem) :] for i in indices}, budget)

    def _passes(self, triplets: Sequence[Triplet]) -> Iterator[tuple[Stem, Pack]]:
        for shared, packs in self._plans(triplets):
            stem = Stem(self._network, shared)
            yield from ((stem, packed) for packed in packs)

    def _score(self, stem: Stem, packed: Pack, triplets: Sequence[Triplet]) -> Iterator[Scored]:
        network = self._network
        # One row of logits for each distinct distribution that a response token was drawn from.
        rows: dict[tuple[int, float, int | None], int] = {}
        rows_of: dict[int, list[int]] = {}
        for index, path in packed.paths.items():
            triplet = triplets[index]
            owner = None if triplet.schema is None else index
            rows_of[index] = [
                rows.setdefault((place, triplet.temperature or 1.0, owner), len(rows))
                for place in path[-len(triplet.response_ids) :]
            ]
        logits = network.pack_logits(
            packed, [place for place, _, _ in rows], stem.length, stem.before
        )
        temperatures = [temperature for _, temperature, _ in rows]
        if set(temperatures) != {1.0}:
            logits = logits / logits.new_tensor(temperatures)[:, None]
        if constrained := [index for index in rows_of if triplets[index].schema is not None]:
            forbidden = torch.zeros_like(logits, dtype=torch.bool)
            for index in constrained:
                masks = self._grammars.replay(
                    triplets[index].schema or {}, triplets[index].response_ids
                )
                forbidden[rows_of[index]] = masks.to(network.device)
            logits = logits.masked_fill(forbidden, _IMPOSSIBLE)
        logprobs = logits.log_softmax(-1)
        used = network.tensor([row for each in rows_of.values() for row in each])
        targets = network.tensor([token for i in rows_of for token in triplets[i].response_ids])
        lengths = [len(each) for each in rows_of.values()]
        chosen, entropies = logprobs[used, targets], _Entropy.apply(logprobs)[used]
        return zip(rows_of, chosen.split(lengths), entropies.split(lengths), strict=True)


_IMPOSSIBLE = -1e30  # not -inf: its probability of 0 times itself must be 0


class _Entropy(torch.autograd.Function):
    """Keeps no second table the size of the logits, which autograd would."""

    @staticmethod
    def forward(ctx: Any, logprobs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(logprobs)
        return torch.cat([-(rows.exp() * rows).sum(-1) for rows in logprobs.split(16)])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        (logprobs,) = ctx.saved_tensors
        return -gradients[0][:, None] * logprobs.exp() * (logprobs + 1)
