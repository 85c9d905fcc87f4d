"""How many tokens the learner takes in one pass: as set, or as free memory allows."""

import logging
from collections.abc import Callable

logger = logging.getLogger("agl")

_MIN_TOKENS = 256


class TrainingLimits:
    def __init__(self, chosen: int | None, size: int, free: Callable[[], int], device: str) -> None:
        """`chosen` is the `micro_batch_tokens` setting, and `size` one token's bytes."""
        self._chosen, self._token_bytes, self._free = chosen, size, free
        # The agents need a CPU's memory too, and a CPU is no faster on a longer pass.
        self._share, self._longest_pass = (0.3, 512) if device == "cpu" else (0.6, 16384)
        self._scale = 1.0

    def tokens(self) -> tuple[int, int]:
        """The size of a micro-batch, and for how many tokens the activations fit in memory."""
        fitting = self._chosen or max(_MIN_TOKENS, self._free() * self._share / self._token_bytes)
        batch = self._chosen or min(fitting, self._longest_pass)
        return max(1, int(batch * self._scale)), int(fitting * self._scale)

    def shrink(self) -> bool:
        """Halves both. Returns False if they are too small to halve."""
        if self.tokens()[0] <= 16:
            return False
        self._scale /= 2
        message = "Training ran out of memory: going on with %d tokens in a pass."
        logger.warning(message, self.tokens()[0])
        return True
