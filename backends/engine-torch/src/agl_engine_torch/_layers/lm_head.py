"""The output layer by itself, so that logits can be made a few rows at a time."""

from typing import Any

import torch
from torch import Tensor

from agl import UsageError


class LMHead:
    def __init__(self, model: Any, states: Tensor, expected: Tensor) -> None:
        """Finds the scale and soft cap that turn one row of `states` into the `expected` logits."""
        self._layer = model.get_output_embeddings()
        self.vocab_size = len(expected)
        config = model.config.get_text_config()
        # Families name their scale differently, and some apply it before this layer.
        scales = [getattr(config, name, None) or 1 for name in _SCALES]
        caps = [getattr(config, name, None) for name in _CAPS]
        raw, errors = self._layer(states)[0, : self.vocab_size].float(), {}
        for scale in (1, *scales, *(1 / each for each in scales)):
            for cap in (None, *caps):
                errors[scale, cap] = float((_scale_and_cap(raw, scale, cap) - expected).norm())
        self._scaling = min(errors, key=errors.__getitem__)
        if not errors[self._scaling] <= 0.02 * expected.norm():
            raise UsageError(
                f"{type(model).__name__} reshapes its logits in a way that the torch engine "
                "does not know, or they are not finite: choose another model"
            )

    def __call__(self, states: Tensor) -> Tensor:
        logits = self._layer(states)
        if logits.shape[1] > self.vocab_size:
            logits = logits[:, : self.vocab_size]
        if logits.dtype != torch.float32 and type(self._layer) is torch.nn.Linear:
            logits = self._with_exact_top(logits.float(), states)
        return _scale_and_cap(logits.float(), *self._scaling)

    def _with_exact_top(self, logits: Tensor, states: Tensor) -> Tensor:
        """bfloat16 rounds a logit of 20 to an eighth, so the likeliest are redone in float32."""
        top = logits.detach().topk(min(_EXACT_LOGITS, self.vocab_size), sorted=False).indices
        exact = (self._layer.weight[top].float() * states.float()[:, None]).sum(-1)
        bias = self._layer.bias
        return logits.scatter_(1, top, exact if bias is None else exact + bias[top])


_EXACT_LOGITS = 16
_SCALES = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def _scale_and_cap(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    if scale != 1:
        logits = logits * scale
    return torch.tanh(logits / cap) * cap if cap else logits
