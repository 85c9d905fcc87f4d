"""Next-token logits from transformers' own KV cache, for models that cannot run a prefix tree."""

import copy
import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agl_engine_torch._layers.attention import UnsupportedError
from agl_engine_torch._model.fast_paths import check_batchable
from agl_engine_torch._model.runner import ModelRunner
from agl_engine_torch._sampler.limits import SamplingLimits
from agl_engine_torch._sampler.sequence import DecoderOutput, Sequence

logger = logging.getLogger("agl")

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_UNBATCHED_ROWS = 16


@dataclass
class _Batch:
    """Its rows are padded on the left to the longest."""

    seqs: list[Sequence]
    lengths: list[int]
    cache: Any


class RowDecoder:
    """Prefills each distinct prompt once, and decodes all sequences in one padded batch."""

    def __init__(self, runner: ModelRunner, policy: str | None, limits: SamplingLimits) -> None:
        self._runner, self._policy, self._limits = runner, policy, limits
        self._parameters = inspect.signature(runner.hf_model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), "")
        self.tokens_computed = 0
        self.clear()
        with torch.inference_mode():
            self.supports_batches = self._check(self._probe_batches, "decodes one row at a time")
            self._reuses_prefixes = self._check(self._probe_reuse, "reads each history again")
        self.tokens_computed = 0

    def clear(self) -> None:
        self._max_bytes = 0
        self._batches: list[_Batch] = []
        self._prompts: dict[tuple[int, ...], tuple[Any, Tensor, int]] = {}
        """Each prefilled prompt's KV cache, logits and size in bytes, the most recent last."""

    @property
    def tokens_held(self) -> int:
        return sum(max(batch.lengths) * len(batch.lengths) for batch in self._batches)

    def step(self, seqs: list[Sequence]) -> DecoderOutput:
        self._runner.use_policy(self._policy)
        limits = self._limits
        self._max_bytes = self._max_bytes or limits.cache_tokens()[1] * limits.token_bytes
        seqs = seqs[: limits.max_sequences][: None if self.supports_batches else _UNBATCHED_ROWS]
        live = set(seqs)
        self._batches = [batch for batch in self._batches if self._drop_finished(batch, live)]
        running = {seq for batch in self._batches for seq in batch.seqs}
        if waiting := [seq for seq in seqs if seq not in running]:
            cache, logits, size = self._prefill(waiting[0].tokens)
            held = sum(_bytes(batch.cache) for batch in self._batches)
            fitting = (self._max_bytes - max(held, size * len(running))) // max(size, 1)
            alike = [seq for seq in waiting if seq.tokens == waiting[0].tokens]
            if joining := alike[: max(fitting, int(not running))]:
                self._join(joining, cache)
                return DecoderOutput(logits.clone(), dict.fromkeys(joining, 0))
        logits = torch.cat([self._decode(batch) for batch in self._batches])
        order = [seq for batch in self._batches for seq in batch.seqs]
        return DecoderOutput(logits, {seq: row for row, seq in enumerate(order)})

    def _run(self, rows: list[list[int]], cache: Any, **inputs: Any) -> tuple[Any, Tensor]:
        if cache is not None:
            inputs[self._cache_name] = cache
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        output = self._runner(rows, use_cache=True, **inputs)
        self.tokens_computed += sum(map(len, rows))
        return getattr(output, self._cache_name, None), output.logits[:, -1].float()

    def _prefill(self, tokens: list[int]) -> tuple[Any, Tensor, int]:
        if not (found := self._prompts.pop(key := tuple(tokens), None)):
            starts = [p for p in self._prompts if self._reuses_prefixes and key[: len(p)] == p]
            start = max(starts, key=len, default=())
            cache = copy.deepcopy(self._prompts[start][0]) if start else None
            cache, logits = self._run([tokens[len(start) :]], cache, start=len(start))
            found = cache, logits, _bytes(cache)
        while self._prompts and (
            len(self._prompts) >= self._limits.max_sequences
            or sum(size for _, _, size in self._prompts.values()) > self._max_bytes / 4
        ):
            del self._prompts[next(iter(self._prompts))]
        self._prompts[key] = found
        return found

    def _join(self, seqs: list[Sequence], cache: Any) -> None:
        length = len(seqs[0].tokens)
        if not self.supports_batches:
            self._batches += [_Batch([each], [length], copy.deepcopy(cache)) for each in seqs]
            return
        self._batches.append(self._repeated(seqs, cache))
        if len(self._batches) == 2:
            self._batches = [_merged(*self._batches)]

    def _repeated(self, seqs: list[Sequence], cache: Any) -> _Batch:
        cache = copy.deepcopy(cache)
        cache.reorder_cache(self._runner.tensor([0] * len(seqs)))
        return _Batch(seqs, [len(seq.tokens) for seq in seqs], cache)

    def _drop_finished(self, batch: _Batch, live: set[Sequence]) -> bool:
        rows = [row for row, seq in enumerate(batch.seqs) if seq in live]
        if 0 < len(rows) < len(batch.seqs):
            batch.seqs = [batch.seqs[row] for row in rows]
            batch.lengths = [batch.lengths[row] for row in rows]
            batch.cache.reorder_cache(self._runner.tensor(rows))
            _resize(batch.cache, max(batch.lengths))
        return bool(rows)

    def _decode(self, batch: _Batch) -> Tensor:
        if batch.cache is None:
            return self._run([batch.seqs[0].tokens], None)[1]
        inputs, longest = {}, max(batch.lengths)
        lengths = self._runner.tensor(batch.lengths)[:, None]
        if "position_ids" in self._parameters:
            inputs["position_ids"] = lengths
        if min(batch.lengths) < longest and _attention_layers(batch.cache):
            columns = torch.arange(longest + 1, device=lengths.device)
            inputs["attention_mask"] = (columns >= longest - lengths).long()
        rows = [seq.tokens[-1:] for seq in batch.seqs]
        batch.cache, logits = self._run(rows, batch.cache, **inputs)
        batch.lengths = [length + 1 for length in batch.lengths]
        return logits

    def _check(self, probe: Any, otherwise: str) -> bool:
        self._runner.use_policy(self._policy)
        try:
            check_batchable(self._runner.config)
            for tokens, logits in probe():
                if not self._runner.logits_agree(logits, self._run([tokens], None)[1]):
                    raise UnsupportedError("its output would change")
        except Exception as reason:
            if self._policy is not None:
                logger.info("%s %s (%s).", type(self._runner.hf_model).__name__, otherwise, reason)
            return False
        return True

    def _probe_batches(self) -> Iterator[tuple[list[int], Tensor]]:
        seqs = [Sequence([5, 6, 7, 8, 9, 10, 11, 12]), Sequence([13, 14])]
        batch = _merged(*(self._repeated([c], self._run([c.tokens], None)[0]) for c in seqs))
        for staying in (seqs, seqs[1:]):
            self._drop_finished(batch, set(staying))
            for seq in staying:
                seq.tokens.append(15)
            yield from zip([seq.tokens for seq in staying], self._decode(batch), strict=True)

    def _probe_reuse(self) -> Iterator[tuple[list[int], Tensor]]:
        cache, _ = self._run([[5, 6, 7, 8, 9]], None)
        # A recurrent layer that dropped its state could hide within bfloat16's rounding.
        if cache is None or self._runner.dtype != torch.float32:
            raise UnsupportedError("only float32 shows that its cache continues")
        yield [5, 6, 7, 8, 9, 10, 11], self._run([[10, 11]], cache)[1]


def _attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if isinstance(getattr(layer, "keys", None), Tensor)]


def _resize(cache: Any, length: int) -> None:
    """Pads or cuts the cached keys and values on the left."""
    for layer in _attention_layers(cache):
        window = getattr(layer, "sliding_window", None)
        padding = (min(length, window - 1) if window else length) - layer.keys.shape[-2]
        if padding:
            layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, padding, 0))
            layer.values = torch.nn.functional.pad(layer.values, (0, 0, padding, 0))
    for layer in cache.layers:
        for name in [name for name in vars(layer) if name.startswith("cumulative_length")]:
            setattr(layer, name, getattr(layer, name) * 0 + length)  # a number or a tensor


def _tensors(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yields (a dict, a key in it) for each tensor that has a batch dimension."""
    for layer in getattr(cache, "layers", ()):
        for holder in (vars(layer), *(v for v in vars(layer).values() if isinstance(v, dict))):
            yield from ((holder, k) for k, v in holder.items() if torch.is_tensor(v) and v.ndim > 1)


def _bytes(cache: Any) -> int:
    return sum(holder[name].nbytes for holder, name in _tensors(cache))


def _merged(first: _Batch, second: _Batch) -> _Batch:
    lengths = first.lengths + second.lengths
    for batch in (first, second):
        _resize(batch.cache, max(lengths))
    for (ours, name), (theirs, _) in zip(
        _tensors(first.cache), _tensors(second.cache), strict=True
    ):
        ours[name] = torch.cat([ours[name], theirs[name]])
    return _Batch(first.seqs + second.seqs, lengths, first.cache)
