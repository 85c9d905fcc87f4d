"""Replays a decoding step as a CUDA graph, which takes one launch in place of a thousand."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from agl.plugin import EngineError
from agl_engine_torch._model.memory import is_out_of_memory
from agl_engine_torch._model.runner import ModelRunner

logger = logging.getLogger("agl")

_STEPS_BEFORE_CAPTURE = 2
_MAX_GRAPHS = 4


class CUDAGraphs:
    def __init__(self, runner: ModelRunner, *, wanted: bool) -> None:
        self._runner = runner
        # Transformers' own layers may wait for the device, which a capture forbids.
        self.enabled = wanted and runner.fused is not None
        self.replays = 0
        self._broken: EngineError | None = None
        self.clear()

    def clear(self) -> None:
        """Call it when a cache moves: a graph holds the addresses of the tensors that it reads."""
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._pool: Any = None

    def run(self, shape: Hashable, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Running `step` twice on the same inputs must change nothing.

        Graphs share their memory, so the result lasts only until the next call.
        """
        if self._broken:
            raise self._broken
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
                replay, self._pool = capture(lambda: step(inputs), self._pool)
                if not self._runner.logits_agree(replay(), expected):
                    raise RuntimeError("a replay changes the output")
                self._graphs[shape] = inputs, replay
            except EngineError as error:
                self._broken = error
                raise
            except RuntimeError as reason:
                if is_out_of_memory(reason):
                    raise
                logger.warning("CUDA graphs do not work here (%s): going on without.", reason)
                self.enabled = False
                self.clear()
        return expected


def capture(step: Callable[[], Tensor], pool: Any) -> tuple[Callable[[], Tensor], Any]:
    """Returns the replay, and the memory pool that later graphs can share while this one lives."""
    graph, failure, output = torch.cuda.CUDAGraph(), None, torch.empty(0)
    try:
        # torch stays on its side stream if a capture cannot end. The outer context comes back.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            try:
                output = step()
            except RuntimeError as error:
                failure = error
    except RuntimeError as error:
        # The allocator may still be capturing, so nothing that follows could be trusted.
        cause = str(failure or error).partition("\n")[0]
        raise EngineError(f"a CUDA graph's capture broke ({cause}): set compile=false") from error
    if failure:
        raise failure

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay, graph.pool()
