"""Next-token logits for growing sequences, from one shared prefix cache."""

import functools

import numpy as np
import torch
from torch import Tensor

from agl_engine_torch._layers.tree_layout import TreeLayout
from agl_engine_torch._model.image_tokens import continues_image
from agl_engine_torch._model.memory import release_memory
from agl_engine_torch._model.runner import ModelRunner
from agl_engine_torch._sampler import decode_step
from agl_engine_torch._sampler.block_manager import BlockManager
from agl_engine_torch._sampler.cuda_graphs import CUDAGraphs
from agl_engine_torch._sampler.limits import SamplingLimits
from agl_engine_torch._sampler.prefix_cache import PrefixCache
from agl_engine_torch._sampler.sequence import DecoderOutput, Sequence

_FIRST_SLOTS = 4096


class TreeDecoder:
    """A pass is either a chunked prefill, or a decoding step for every running sequence."""

    def __init__(
        self, runner: ModelRunner, policy: str | None, limits: SamplingLimits, graphs: CUDAGraphs
    ) -> None:
        self._runner, self._policy, self._limits, self.graphs = runner, policy, limits, graphs
        self.tokens_computed = 0
        self._is_revisited = False
        """Whether a call has built on one that had ended. Until then, few of those are kept."""
        self.clear()

    def clear(self) -> None:
        self._capacity = 0
        self._cache = PrefixCache()
        self._blocks = BlockManager(self._cache, 0, self._runner)
        self.graphs.clear()
        self._current: set[Sequence] = set()
        self._evicted_for: set[Sequence] = set()
        """The sequences that were current at the last eviction."""
        self._peak_sequences = 0
        self._finished: list[list[int]] = []
        """The slots of the latest replies, kept because an agent's next turn continues them."""

    @property
    def tokens_held(self) -> int:
        return self._cache.size

    def step(self, seqs: list[Sequence]) -> DecoderOutput:
        """Oldest first. A sequence that does not fit waits, or is preempted and recomputed."""
        self._runner.use_policy(self._policy)
        if not self._capacity:
            self._capacity, block_tokens = self._limits.cache_tokens()
            self._blocks = BlockManager(self._cache, block_tokens, self._runner)
        self._peak_sequences = max(self._peak_sequences, len(seqs))
        seqs = seqs[: self._limits.max_sequences]
        previous, self._current = self._current, set(seqs)
        self._finished += [seq.slots for seq in previous - self._current]
        del self._finished[: -self._peak_sequences]
        # Before any eviction, or a long history would be evicted to make room for itself.
        for seq in seqs:
            self._cache.skip_cached(seq)
        if not self._is_revisited:
            running = previous & self._current
            self._is_revisited = any(_revisits(seq, running) for seq in self._current - previous)
        admitted = self._admit(seqs)
        if prefilling := [seq for seq in admitted if seq.uncomputed > 1 or not seq.slots]:
            return self._prefill(prefilling)
        return self._decode(admitted)

    def _decode(self, seqs: list[Sequence]) -> DecoderOutput:
        runner, cache, blocks = self._runner, self._cache, self._blocks
        builds, running = blocks.builds, blocks.allocate(seqs)
        if blocks.builds != builds:
            self.graphs.clear()
        shape, inputs, rows = decode_step.plan(running, cache, blocks, padded=self.graphs.enabled)
        step = functools.partial(decode_step.run, runner, cache, blocks, shape)
        self.tokens_computed += max(rows.values()) + 1
        return DecoderOutput(self.graphs.run(shape, step, runner.tensor(inputs)), rows)

    def _prefill(self, seqs: list[Sequence]) -> DecoderOutput:
        runner, cache = self._runner, self._cache
        query_of: dict[int, int] = {}
        tokens, positions, runs = [], [], []
        most = self._limits.max_prefill_tokens + len(seqs)
        for seq in sorted(seqs, key=lambda seq: seq.tokens):
            before = len(tokens)
            while seq.uncomputed and (
                len(tokens) < most or cache.next_slot(seq) in query_of or self._is_inside_image(seq)
            ):
                if (slot := cache.claim(seq)) not in query_of:
                    query_of[slot] = len(tokens)
                    positions.append(len(seq.slots) - 1)
                    tokens.append(seq.tokens[positions[-1]])
            if len(tokens) > before:
                runs.append((np.array(seq.slots), len(tokens) - before))
        places = np.full(cache.size, -1)
        places[list(query_of)] = 0
        earlier = []
        for path, _ in runs:  # in this order, the keys of each unbranched chain are adjacent
            earlier.append(path[places[path] < 0])
            places[earlier[-1]] = 0
        cached = np.concatenate(earlier)
        order = np.append(cached, list(query_of))
        places[order] = np.arange(len(order))
        layout = TreeLayout([(places[path], new) for path, new in runs], len(cached), runner.device)
        old, new = runner.tensor(order).split([len(cached), len(tokens)])

        def join_kv(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            pairs = cache.write(layer, new, key, value)
            if not len(old):
                return key, value
            pairs = torch.cat([cache.layers[layer].index_select(0, old), pairs])
            return pairs[..., : key.shape[-1]], pairs[..., key.shape[-1] :]

        ready = {seq: query_of[seq.slots[-1]] for seq in seqs if not seq.uncomputed}
        rows = {query: row for row, query in enumerate(dict.fromkeys(ready.values()))}
        attend, wanted = runner.attention(layout, tokens, join_kv), runner.tensor(list(rows))
        ids, at = runner.tensor([tokens, positions])
        states = runner.hidden_states(ids, at, attend, wanted)
        self.tokens_computed += len(tokens)
        return DecoderOutput(runner.logits(states), {c: rows[query] for c, query in ready.items()})

    def _is_inside_image(self, seq: Sequence) -> bool:
        """Whether stopping here would split an image whose tokens all attend to each other."""
        read, whole = len(seq.slots), self._runner.images.longest_bidirectional > 0
        return whole and read > 0 and continues_image(*seq.tokens[read - 1 : read + 1])

    def _admit(self, seqs: list[Sequence]) -> list[Sequence]:
        cache, uncomputed = self._cache, sum(seq.uncomputed for seq in seqs)
        overrun = len(seqs) + self._runner.images.longest_bidirectional
        one_pass = min(uncomputed, self._limits.max_prefill_tokens + overrun)
        room = self._capacity - cache.used
        # While the same sequences wait, evicting again would free nothing.
        may_help = self._evicted_for != self._current or room < seqs[0].uncomputed
        if (uncomputed > room and may_help) or cache.size - cache.used < min(one_pass, room):
            self._evict(seqs, uncomputed, one_pass)
        room, admitted = self._capacity - cache.used, []
        for seq in seqs:
            if (room := room - seq.uncomputed) < 0:
                break
            admitted.append(seq)
        return admitted

    def _evict(self, seqs: list[Sequence], uncomputed: int, one_pass: int) -> None:
        """Frees unused slots before it grows the cache, so a long evaluation does not fill it."""
        oldest = seqs[0]
        if len(oldest.tokens) > self._capacity:
            self._capacity = len(oldest.tokens) * 5 // 4
        kept, count = np.zeros(self._cache.size, bool), 0

        def keeps(path: list[int], limit: int) -> bool:
            nonlocal count
            slots = np.array(path, np.int64)
            if (total := count + len(slots) - int(kept[slots].sum())) > limit:
                return False
            kept[slots], count = True, total
            return True

        for seq in seqs:
            if not keeps(seq.slots, self._capacity - oldest.uncomputed):
                seq.slots = []
        spare = self._capacity * 7 // 8 - uncomputed
        if not self._is_revisited:
            spare = min(spare, count + max(_FIRST_SLOTS // 4, count // 16))
        self._finished = [path for path in reversed(self._finished) if keeps(path, spare)][::-1]
        needed = count + one_pass + self._limits.max_prefill_tokens
        # Growing copies the cache, so it waits until little would be left to spare.
        wanted = needed * 5 // 4 if needed * 9 // 8 > self._cache.size else 0
        release_memory()
        self._cache.keep(kept, min(self._capacity, max(_FIRST_SLOTS, wanted)))
        self._blocks.clear()
        self.graphs.clear()
        self._evicted_for = self._current


def _revisits(seq: Sequence, running: set[Sequence]) -> bool:
    """Whether a good part of a new sequence was cached, and not thanks to a running one."""
    end = len(seq.slots)
    if 4 * end < len(seq.tokens):
        return False
    return all(other.slots[end - 1 : end] != seq.slots[-1:] for other in running)
