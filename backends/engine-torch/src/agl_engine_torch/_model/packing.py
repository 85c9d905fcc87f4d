"""Packs token sequences into prefix trees of bounded size."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Pack:
    """A prefix tree: the distinct tokens of some sequences, in depth-first order."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each sequence's index, the places of its tokens in `tokens`."""
    runs: list[tuple[list[int], int]] = field(default_factory=list)
    """Each path, and how many tokens at its end it added."""

    @classmethod
    def of(cls, sequence: Sequence[int], index: int = 0) -> "Pack":
        packed = cls()
        packed.add(index, sequence, [])
        return packed

    def add(self, index: int, sequence: Sequence[int], shared: list[int]) -> None:
        """`shared` is the path of the prefix that the pack already holds."""
        new = len(sequence) - len(shared)
        path = self.paths[index] = [*shared, *range(len(self.tokens), len(self.tokens) + new)]
        self.tokens += sequence[len(shared) :]
        self.positions += range(len(shared), len(sequence))
        self.runs.append((path, new))


def pack(sequences: Mapping[int, list[int]], budget: int) -> Iterator[Pack]:
    """A pack holds up to `budget` tokens, or up to twice its first sequence if they share most.

    The second bound keeps a long prompt from being computed again for each of its replies.
    """
    # Once sorted, a sequence shares the most with the one just before it.
    order = sorted(sequences, key=sequences.__getitem__)
    # A rollout's turns each extend the last, and go into one pack.
    reach = [len(sequences[index]) for index in order]
    for place in reversed(range(len(order) - 1)):
        if sequences[order[place + 1]][: reach[place]] == sequences[order[place]]:
            reach[place] = reach[place + 1]
    current, previous, path, first = Pack(), [], [], 0
    for index, length in zip(order, reach, strict=True):
        sequence = sequences[index]
        shared = _common_length(previous, sequence)
        limit = max(budget, first * (2 if 2 * shared > length else 1))
        if current.paths and len(current.tokens) + length - shared > limit:
            yield current
            current, shared = Pack(), 0
        if not current.paths:
            first = length
        current.add(index, sequence, path[:shared])
        previous, path = sequence, current.paths[index]
    if current.paths:
        yield current


def shared_prefixes(
    prompts: Mapping[int, list[int]], sequences: Mapping[int, list[int]], budget: int
) -> Iterator[tuple[list[int], list[int]]]:
    """PrefixCache to compute once, each with the indices of the sequences that continue it.

    The batch shares one prefix. A group too large for one pack gets its own, longer prefix.
    """
    root, rest = common_prefix(list(prompts.values())), []
    order = sorted(prompts, key=prompts.__getitem__)
    groups = [[order[0]]]
    for before, index in itertools.pairwise(order):
        if _common_length(prompts[before], prompts[index]) <= 2 * len(root) + budget // 4:
            groups.append([])
        groups[-1].append(index)
    for group in groups:
        rows = sorted(sequences[index] for index in group)
        shared = itertools.starmap(_common_length, itertools.pairwise(rows))
        if len(group) > 1 and sum(map(len, rows)) - sum(shared) - len(root) > budget:
            yield common_prefix([prompts[index] for index in group]), group
        else:
            rest += group
    if rest:
        yield root, rest


def common_prefix(sequences: Sequence[list[int]]) -> list[int]:
    first = min(sequences)
    return first[: _common_length(first, max(sequences))]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
