"""How much the sampler takes on at once: as set, or as free memory allows."""

import logging
from collections.abc import Callable

from agl_engine_torch._model.cores import most_threads
from agl_engine_torch._options import TorchOptions

logger = logging.getLogger("agl")

# Besides the prefix cache, the decoding blocks may take this many times its size.
_BLOCKS_RATIO = 1.5
_MIN_TOKENS = 256


class SamplingLimits:
    def __init__(
        self, options: TorchOptions, size: int, free: Callable[[], int], device: str
    ) -> None:
        self._options, self.token_bytes, self._free = options, size, free
        self._share = 0.5 if device == "cpu" else 0.8  # the agents need a CPU's memory too
        # A few cores are busy with 32 rows. More would take memory, and be no faster.
        cpu_rows = min(128, max(32, 16 * most_threads()))
        self._defaults = (cpu_rows, 512) if device == "cpu" else (256, 4096)
        self.max_sequences, self.max_prefill_tokens = self._defaults
        self._cache_scale = 1.0

    def cache_tokens(self) -> tuple[int, int]:
        """The capacity of one policy's prefix cache, and of its decoding blocks."""
        policies = len(self._options.policies) + 1
        room = self._free() * self._share / (1 + _BLOCKS_RATIO) / policies
        fitting = max(_MIN_TOKENS, room / self.token_bytes)
        cache = self._options.cache_tokens or fitting
        blocks = _BLOCKS_RATIO * max(cache, fitting)
        return max(1, int(cache * self._cache_scale)), int(blocks * self._cache_scale)

    def shrink(self, sequences: int, cached: int) -> bool:
        """Halves what was in use when memory ran out.

        Returns False if one sequence alone is too much, and restores the limits for the others.
        """
        if min(sequences, self.max_sequences) == 1 and self.max_prefill_tokens <= 32:
            (self.max_sequences, self.max_prefill_tokens), self._cache_scale = self._defaults, 1.0
            return False
        if sequences > 1:
            self.max_sequences = max(1, min(sequences, self.max_sequences) // 2)
        self.max_prefill_tokens = max(32, self.max_prefill_tokens // 2)
        self._cache_scale *= min(1, max(cached, 8192) / self.cache_tokens()[0]) / 2
        message = "Sampling ran out of memory: going on with %d replies at once."
        logger.warning(message, self.max_sequences)
        return True
