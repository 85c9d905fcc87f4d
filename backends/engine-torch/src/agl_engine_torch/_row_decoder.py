"""Next-token logits from the model's own cache, for architectures that take no tree."""

import copy
import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agl_engine_torch._attention import UnsupportedError
from agl_engine_torch._budgets import Budgets
from agl_engine_torch._cursor import Cursor, Step
from agl_engine_torch._network import Network

logger = logging.getLogger("agl")

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_UNBATCHED_ROWS = 16


@dataclass
class _Batch:
    """Its rows are padded on the left to the longest."""

    cursors: list[Cursor]
    lengths: list[int]
    cache: Any


class RowDecoder:
    """Reads each distinct prompt once, and decodes its rows together with all others."""

    def __init__(self, network: Network, policy: str | None, budgets: Budgets) -> None:
        self._network, self._policy, self._budgets = network, policy, budgets
        self._parameters = inspect.signature(network.plain.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), "")
        self.tokens_computed = 0
        self.clear()
        with torch.inference_mode():
            self.takes_batches = self._passes(self._probe_batches, "decodes one row at a time")
            self._continues = self._passes(self._probe_continuing, "reads each history again")
        self.tokens_computed = 0

    def clear(self) -> None:
        self._room = 0
        self._batches: list[_Batch] = []
        self._prompts: dict[tuple[int, ...], tuple[Any, Tensor, int]] = {}
        """The cache, logits and bytes of each, the latest last."""

    @property
    def tokens_held(self) -> int:
        return sum(max(batch.lengths) * len(batch.lengths) for batch in self._batches)

    def step(self, cursors: Sequence[Cursor]) -> Step:
        self._network.use(self._policy)
        self._room = (
            self._room or self._budgets.cache_tokens()[1] * self._budgets.cached_token_bytes
        )
        most = (
            self._budgets.rows if self.takes_batches else min(self._budgets.rows, _UNBATCHED_ROWS)
        )
        cursors = cursors[:most]
        live = set(cursors)
        self._batches = [batch for batch in self._batches if self._keep(batch, live)]
        seated = {cursor for batch in self._batches for cursor in batch.cursors}
        if waiting := [cursor for cursor in cursors if cursor not in seated]:
            cache, logits, size = self._prompt(waiting[0].tokens)
            held = sum(_bytes(batch.cache) for batch in self._batches)
            fitting = (self._room - max(held, size * len(seated))) // max(size, 1)
            alike = [cursor for cursor in waiting if cursor.tokens == waiting[0].tokens]
            if joining := alike[: max(fitting, int(not seated))]:
                self._join(joining, cache)
                return Step(logits.clone(), dict.fromkeys(joining, 0), joining)
        logits = torch.cat([self._decode(batch) for batch in self._batches])
        order = [cursor for batch in self._batches for cursor in batch.cursors]
        return Step(logits, {cursor: row for row, cursor in enumerate(order)}, order)

    def _run(self, rows: list[list[int]], cache: Any, **inputs: Any) -> tuple[Any, Tensor]:
        if cache is not None:
            inputs[self._cache_name] = cache
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        output = self._network(rows, use_cache=True, **inputs)
        self.tokens_computed += sum(map(len, rows))
        return getattr(output, self._cache_name, None), output.logits[:, -1].float()

    def _prompt(self, tokens: list[int]) -> tuple[Any, Tensor, int]:
        if not (found := self._prompts.pop(key := tuple(tokens), None)):
            starts = [p for p in self._prompts if self._continues and key[: len(p)] == p]
            start = max(starts, key=len, default=())
            cache = copy.deepcopy(self._prompts[start][0]) if start else None
            cache, logits = self._run([tokens[len(start) :]], cache, start=len(start))
            found = cache, logits, _bytes(cache)
        while self._prompts and (
            len(self._prompts) >= self._budgets.rows
            or sum(size for _, _, size in self._prompts.values()) > self._room / 4
        ):
            del self._prompts[next(iter(self._prompts))]
        self._prompts[key] = found
        return found

    def _join(self, cursors: list[Cursor], cache: Any) -> None:
        length = len(cursors[0].tokens)
        if not self.takes_batches:
            self._batches += [_Batch([each], [length], copy.deepcopy(cache)) for each in cursors]
            return
        self._batches.append(self._repeated(cursors, cache))
        if len(self._batches) == 2:
            self._batches = [_merged(*self._batches)]

    def _repeated(self, cursors: list[Cursor], cache: Any) -> _Batch:
        cache = copy.deepcopy(cache)
        cache.reorder_cache(self._network.tensor([0] * len(cursors)))
        return _Batch(cursors, [len(cursor.tokens) for cursor in cursors], cache)

    def _keep(self, batch: _Batch, live: set[Cursor]) -> bool:
        rows = [row for row, cursor in enumerate(batch.cursors) if cursor in live]
        if 0 < len(rows) < len(batch.cursors):
            batch.cursors = [batch.cursors[row] for row in rows]
            batch.lengths = [batch.lengths[row] for row in rows]
            batch.cache.reorder_cache(self._network.tensor(rows))
            _resize(batch.cache, max(batch.lengths))
        return bool(rows)

    def _decode(self, batch: _Batch) -> Tensor:
        if batch.cache is None:
            return self._run([batch.cursors[0].tokens], None)[1]
        inputs, longest = {}, max(batch.lengths)
        lengths = self._network.tensor(batch.lengths)[:, None]
        if "position_ids" in self._parameters:
            inputs["position_ids"] = lengths
        if min(batch.lengths) < longest and _attention_layers(batch.cache):
            columns = torch.arange(longest + 1, device=lengths.device)
            inputs["attention_mask"] = (columns >= longest - lengths).long()
        rows = [cursor.tokens[-1:] for cursor in batch.cursors]
        batch.cache, logits = self._run(rows, batch.cache, **inputs)
        batch.lengths = [length + 1 for length in batch.lengths]
        return logits

    def _passes(self, probe: Any, otherwise: str) -> bool:
        self._network.use(self._policy)
        try:
            self._network.check_positions()
            for tokens, logits in probe():
                if not self._network.agrees(logits, self._run([tokens], None)[1]):
                    raise UnsupportedError("its output would change")
        except Exception as reason:
            if self._policy is not None:
                logger.info("%s %s (%s).", type(self._network.plain).__name__, otherwise, reason)
            return False
        return True

    def _probe_batches(self) -> Iterator[tuple[list[int], Tensor]]:
        cursors = [Cursor([5, 6, 7, 8, 9, 10, 11, 12]), Cursor([13, 14])]
        batch = _merged(*(self._repeated([c], self._run([c.tokens], None)[0]) for c in cursors))
        for staying in (cursors, cursors[1:]):
            self._keep(batch, set(staying))
            for cursor in staying:
                cursor.tokens.append(15)
            yield from zip([cursor.tokens for cursor in staying], self._decode(batch), strict=True)

    def _probe_continuing(self) -> Iterator[tuple[list[int], Tensor]]:
        cache, _ = self._run([[5, 6, 7, 8, 9]], None)
        # A recurrent layer that dropped its state could hide within bfloat16's rounding.
        if cache is None or self._network.dtype != torch.float32:
            raise UnsupportedError("only float32 shows that its cache continues")
        yield [5, 6, 7, 8, 9, 10, 11], self._run([[10, 11]], cache)[1]


def _attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if isinstance(getattr(layer, "keys", None), Tensor)]


def _resize(cache: Any, length: int) -> None:
    """Pads or cuts on the left."""
    for layer in _attention_layers(cache):
        window = getattr(layer, "sliding_window", None)
        padding = (min(length, window - 1) if window else length) - layer.keys.shape[-2]
        if padding:
            layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, padding, 0))
            layer.values = torch.nn.functional.pad(layer.values, (0, 0, padding, 0))
    for layer in cache.layers:
        for name in [name for name in vars(layer) if name.startswith("cumulative_length")]:
            setattr(layer, name, getattr(layer, name) * 0 + length)  # a number or a tensor


def _states(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where each tensor is that has a row for each sequence."""
    for layer in getattr(cache, "layers", ()):
        for holder in (vars(layer), *(v for v in vars(layer).values() if isinstance(v, dict))):
            yield from (
                (holder, k) for k, v in holder.items() if isinstance(v, Tensor) and v.ndim > 1
            )


def _bytes(cache: Any) -> int:
    return sum(holder[name].nbytes for holder, name in _states(cache))


def _merged(first: _Batch, second: _Batch) -> _Batch:
    lengths = first.lengths + second.lengths
    for batch in (first, second):
        _resize(batch.cache, max(lengths))
    for (ours, name), (theirs, _) in zip(_states(first.cache), _states(second.cache), strict=True):
        ours[name] = torch.cat([ours[name], theirs[name]])
    return _Batch(first.cursors + second.cursors, lengths, first.cache)
