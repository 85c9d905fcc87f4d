"""Packs token sequences into prefix trees of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Pack:
    """The distinct tokens of some sequences, each before its descendants."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each sequence's index, where its tokens are."""
    runs: list[tuple[list[int], int]] = field(default_factory=list)
    """Each path, and how many tokens at its end it added."""

    def add(self, index: int, sequence: Sequence[int], shared: list[int]) -> None:
        new = len(sequence) - len(shared)
        path = self.paths[index] = [*shared, *range(len(self.tokens), len(self.tokens) + new)]
        self.tokens += sequence[len(shared) :]
        self.positions += range(len(shared), len(sequence))
        self.runs.append((path, new))


def pack(sequences: Mapping[int, list[int]], budget: int) -> Iterator[Pack]:
    """A pack holds up to `budget` tokens, or twice its first sequence if that is more.

    The second bound keeps a long prompt from being computed again for each of its replies.
    """
    current, previous, path, limit = Pack(), [], [], budget
    # Once sorted, a sequence shares the most with the one just before it.
    for index in sorted(sequences, key=sequences.__getitem__):
        sequence = sequences[index]
        shared = _common_length(previous, sequence)
        if current.paths and len(current.tokens) + len(sequence) - shared > limit:
            yield current
            current, shared = Pack(), 0
        if not current.paths:
            limit = max(budget, 2 * len(sequence))
        current.add(index, sequence, path[:shared])
        previous, path = sequence, current.paths[index]
    if current.paths:
        yield current


def common_prefix(sequences: Sequence[list[int]]) -> list[int]:
    first = min(sequences)
    return first[: _common_length(first, max(sequences))]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
