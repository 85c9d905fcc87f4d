"""Replays a decoding step as a CUDA graph, so that the host launches one thing, not a thousand."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from agl_engine_torch._budgets import is_out_of_memory
from agl_engine_torch._network import Network

logger = logging.getLogger("agl")

_STEPS_BEFORE_CAPTURE = 4
_MOST_GRAPHS = 4


class Graphs:
    def __init__(self, network: Network, *, wanted: bool) -> None:
        self._network = network
        # Transformers' own layers may wait for the device, which a capture forbids.
        self.enabled = wanted and network.fused is not None
        self.replays = 0
        self.forget()

    def forget(self) -> None:
        """A graph holds the addresses of the tensors that it reads."""
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}

    def run(self, shape: Hashable, step: Callable[[Tensor], Tensor], numbers: Tensor) -> Tensor:
        """Running `step` twice on the same numbers must change nothing."""
        if found := self._graphs.get(shape):
            inputs, replay = found
            inputs.copy_(numbers)
            self.replays += 1
            self._network.passes += 1
            return replay()
        expected = step(numbers)
        self._seen[shape] += self.enabled
        if self._seen[shape] >= _STEPS_BEFORE_CAPTURE:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            try:
                replay = capture(lambda: step(numbers))
                if not self._network.agrees(replay(), expected):
                    raise RuntimeError("a replay changes the output")
                self._graphs[shape] = numbers, replay
            except RuntimeError as reason:
                if is_out_of_memory(reason):
                    raise
                logger.warning("CUDA graphs do not work here (%s): going on without.", reason)
                self.enabled = False
                self.forget()
        return expected


def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
