"""The trained weights and their AdamW, with the copies for an undo and for a reference model."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from agl.plugin import EngineError
from agl_engine_torch._options import LearnerOptions

Moments = dict[int, dict[str, Tensor]]
"""AdamW's state, by each weight's index."""


class Optimizer:
    def __init__(self, model: Any, options: LearnerOptions) -> None:
        self._options = options
        # Checkpoints store moments by index, and older ones hold only LoRA's, so those come first.
        named = sorted(model.named_parameters(), key=lambda each: "lora_" not in each[0])
        self.weights = [weight for _, weight in named if weight.requires_grad]
        self._reference: list[Tensor] | None = None
        self._before_step: tuple[list[Tensor], Moments] | None = None

    @functools.cached_property
    def _adamw(self) -> torch.optim.AdamW:
        """Made on first use, since a model that only scores has no weights to train."""
        options = self._options
        return torch.optim.AdamW(
            self.weights, options.rate, weight_decay=options.weight_decay, foreach=options.lora
        )

    def step(self, rate_factor: float, *, undoable: bool) -> float:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights, self._options.max_grad_norm)
        if not norm.isfinite():
            raise EngineError(
                "the gradient is not finite, so no step was taken: lower learning_rate"
            )
        self._before_step = None  # freed before the next copy is made
        if undoable:
            self._before_step = [*map(_cpu_copy, self.weights)], _cpu_copy(self.moments())
        self._adamw.param_groups[0]["lr"] = self._options.rate * rate_factor
        self._adamw.step()
        self._adamw.zero_grad()
        return norm.item()

    @torch.no_grad()
    def undo(self) -> None:
        weights, moments = self._before()
        for weight, before in zip(self.weights, weights, strict=True):
            weight.copy_(before)
        self.load_moments(moments)

    @torch.no_grad()
    def rescale(self, factor: float) -> None:
        """AdamW's step is in proportion to its rate, and its moments do not depend on that."""
        for weight, before in zip(self.weights, self._before()[0], strict=True):
            weight.lerp_(before.to(weight.device), 1 - factor)

    def _before(self) -> tuple[list[Tensor], Moments]:
        if self._before_step is None:
            raise EngineError("there is no step to undo: take it with undoable=True")
        return self._before_step

    def moments(self) -> Moments:
        return self._adamw.state_dict()["state"]

    def load_moments(self, moments: Moments) -> None:
        """The learning rate and the weight decay stay those of the current settings."""
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": moments})
        self._before_step = None

    def keep_reference(self) -> None:
        self._reference = [weight.detach().clone() for weight in self.weights]

    @contextlib.contextmanager
    def using_reference(self) -> Iterator[None]:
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


def _cpu_copy(tensors: Any) -> Any:
    if isinstance(tensors, dict):
        return {key: _cpu_copy(each) for key, each in tensors.items()}
    return tensors.detach().to("cpu", copy=True)
