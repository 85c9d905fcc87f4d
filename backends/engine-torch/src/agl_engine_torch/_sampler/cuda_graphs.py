"""Replays a decoding step as a CUDA graph, which takes one launch in place of a thousand."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from agl_engine_torch._model.memory import is_out_of_memory
from agl_engine_torch._model.runner import ModelRunner

logger = logging.getLogger("agl")

_STEPS_BEFORE_CAPTURE = 4
_MAX_GRAPHS = 4


class CUDAGraphs:
    def __init__(self, runner: ModelRunner, *, wanted: bool) -> None:
        self._runner = runner
        # Transformers' own layers may wait for the device, which a capture forbids.
        self.enabled = wanted and runner.fused is not None
        self.replays = 0
        self.clear()

    def clear(self) -> None:
        """Call it when a cache moves: a graph holds the addresses of the tensors that it reads."""
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}

    def run(self, shape: Hashable, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Running `step` twice on the same inputs must change nothing."""
        if found := self._graphs.get(shape):
            captured_inputs, replay = found
            captured_inputs.copy_(inputs)
            self.replays += 1
            self._runner.forward_passes += 1
            return replay()
        expected = step(inputs)
        self._seen[shape] += self.enabled
        if self._seen[shape] >= _STEPS_BEFORE_CAPTURE:
            if len(self._graphs) == _MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            try:
                replay = capture(lambda: step(inputs))
                if not self._runner.logits_agree(replay(), expected):
                    raise RuntimeError("a replay changes the output")
                self._graphs[shape] = inputs, replay
            except RuntimeError as reason:
                if is_out_of_memory(reason):
                    raise
                logger.warning("CUDA graphs do not work here (%s): going on without.", reason)
                self.enabled = False
                self.clear()
        return expected


def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
