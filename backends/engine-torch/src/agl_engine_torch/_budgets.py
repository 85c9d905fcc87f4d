"""How much the sampler and the trainer take on at once: as set, or as free memory allows."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from agl_engine_torch._options import TorchOptions

logger = logging.getLogger("agl")

# The sampler holds its cache, and up to this many times as much for the rows that it is decoding.
_WORKING_COPY = 1.5
_LEAST_TOKENS = 256


class Budgets:
    def __init__(
        self,
        options: TorchOptions,
        config: Any,
        dtype: torch.dtype,
        free: Callable[[], int],
        *,
        on_cpu: bool,
    ) -> None:
        self._options, self._free = options, free
        # A CPU's memory is the agents' too, and it is no faster on a longer pass.
        self._sampling_share, self._training_share = (0.5, 0.3) if on_cpu else (0.8, 0.6)
        self._longest_pass = 512 if on_cpu else 16384
        self._usual = (128, 512) if on_cpu else (256, 4096)
        self.rows, self.prompt_tokens = self._usual
        """Replies in one decoding step, and prompt tokens in one pass."""
        self._cache_scale = self._training_scale = 1.0
        layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        self.cached_token_bytes = sum(_cached_numbers(layer) for layer in layers) * dtype.itemsize
        self._trained_token_bytes = sum(
            8 * layer.hidden_size * 4 + 4 * _inner_width(layer) * dtype.itemsize for layer in layers
        )

    def cache_tokens(self) -> tuple[int, int]:
        """For each policy's cache, and for its rows in flight."""
        policies = len(self._options.policies) + 1
        room = self._free() * self._sampling_share / (1 + _WORKING_COPY) / policies
        fitting = max(_LEAST_TOKENS, room / self.cached_token_bytes)
        cache = self._options.cache_tokens or fitting
        working = _WORKING_COPY * max(cache, fitting)
        return max(1, int(cache * self._cache_scale)), int(working * self._cache_scale)

    def training_tokens(self) -> tuple[int, int]:
        """The tokens of a micro-batch, and how many tokens' activations may be kept."""
        room = self._free() * self._training_share / self._trained_token_bytes
        kept = self._options.micro_batch_tokens or max(_LEAST_TOKENS, room)
        batch = self._options.micro_batch_tokens or min(kept, self._longest_pass)
        return max(1, int(batch * self._training_scale)), int(kept * self._training_scale)

    def shrink_sampling(self, rows: int, cached: int) -> bool:
        """Halves what was in use. False if one call is too much, which is no fault of the rest."""
        if min(rows, self.rows) == 1 and self.prompt_tokens <= 32:
            (self.rows, self.prompt_tokens), self._cache_scale = self._usual, 1.0
            return False
        self.rows = max(1, min(rows, self.rows) // 2) if rows > 1 else self.rows
        self.prompt_tokens = max(32, self.prompt_tokens // 2)
        self._cache_scale *= min(1, max(cached, 8192) / self.cache_tokens()[0]) / 2
        logger.warning("Sampling ran out of memory: going on with %d replies at once.", self.rows)
        return True

    def shrink_training(self) -> bool:
        if self.training_tokens()[0] <= 16:
            return False
        self._training_scale /= 2
        tokens = self.training_tokens()[0]
        logger.warning("Training ran out of memory: going on with %d tokens in a pass.", tokens)
        return True


def _cached_numbers(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    key_heads = getattr(layer, "num_key_value_heads", None) or heads
    width = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
    return 2 * key_heads * (width or layer.hidden_size // heads)


def _inner_width(layer: Any) -> int:
    inner = getattr(layer, "intermediate_size", None) or 4 * layer.hidden_size
    inner = max(inner) if isinstance(inner, list) else inner
    if experts := getattr(layer, "num_experts_per_tok", None):
        return experts * (getattr(layer, "moe_intermediate_size", None) or inner)
    return inner


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)
