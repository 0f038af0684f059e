"""Sequences laid out in one row with no padding, each shared prefix once.

Sorted, a sequence shares its longest prefix with the one before it. So it adds only the rest of its tokens to the
row, and the row is a prefix tree in depth-first order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

_ROW_COST = 1 / 8  # of the budget: the tokens that it is worth reading twice to save a pass


@dataclass(frozen=True)
class Query:
    """A sequence, and the places in it, in rising order, whose outputs are wanted."""

    tokens: Sequence[int]
    places: Sequence[int]


@dataclass(frozen=True)
class Branch:
    """One query's part of a row."""

    index: int  # among the queries that were packed
    path: np.ndarray  # where in the row each of its tokens is
    shared: int  # how many of them an earlier branch put there
    wanted: np.ndarray  # its query's places

    @property
    def own(self) -> int:
        return len(self.path) - self.shared


@dataclass
class Row:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def wanted(self) -> np.ndarray:
        """Where in the row the wanted outputs are, branch after branch."""
        return np.concatenate([branch.path[branch.wanted] for branch in self.branches])

    def add(self, index: int, tokens: list[int], shared: int, wanted: Sequence[int]) -> None:
        path = np.arange(len(self) - shared, len(self) + len(tokens) - shared)
        if shared:
            path[:shared] = self.branches[-1].path[:shared]
        self.branches.append(Branch(index, path, shared, np.asarray(wanted)))
        self.tokens += tokens[shared:]
        self.positions += range(shared, len(tokens))


def pack(queries: Sequence[Query], budget: int, rank: int = 0, ranks: int = 1) -> Iterator[Row]:
    """This rank's rows, of at most `budget` tokens. A longer sequence has a row to itself, as each does at budget 0."""
    needed = [list(query.tokens[: query.places[-1] + 1]) for query in queries]
    order = sorted(range(len(queries)), key=needed.__getitem__)
    if ranks > 1:
        order = _share(order, needed, rank, ranks)
    shared, own = _overlaps([needed[index] for index in order])
    for first, end in pairwise(_cuts(shared, own, budget) if budget else range(len(order) + 1)):
        row = Row()
        for place, index in enumerate(order[first:end], first):
            row.add(index, needed[index], int(shared[place]) if row.branches else 0, queries[index].places)
        yield row


def tree(sequences: Sequence[Sequence[int]]) -> Row:
    """All of them in one row, however long."""
    return next(pack([Query(each, [len(each) - 1]) for each in sequences], budget=2**62), Row())


def _share(order: list[int], sequences: list[list[int]], rank: int, ranks: int) -> list[int]:
    """A run of neighbours, so that they still share their prefixes, with about as many tokens as the other ranks'."""
    _, costs = _overlaps([sequences[index] for index in order])
    owners = (np.cumsum(costs) - costs / 2) * ranks // (costs.sum() + 1)
    return [index for index, owner in zip(order, owners, strict=True) if owner == rank]


def _overlaps(sequences: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens each shares with the one before it, and how many are its own."""
    shared = np.array([_common_length(*pair) for pair in pairwise([[], *sequences])], dtype=np.int64)
    return shared, np.array([len(each) for each in sequences], dtype=np.int64) - shared


def _cuts(shared: np.ndarray, own: np.ndarray, budget: int) -> list[int]:
    """Where each row starts, and the last one ends. What is shared across a cut is read twice, so they avoid that.

    Of cuts that cost the same, the latest wins: the first row has no gradient beside it in memory.
    """
    count, before = len(own), np.concatenate([[0], own.cumsum()])
    furthest = before.searchsorted(before[:-1] + np.maximum(budget - shared, own), "right") - 1
    costs, ends = np.zeros(count + 1), [0] * count  # of the best rows from each sequence on
    for first in reversed(range(count)):
        ends[first] = int(furthest[first] - costs[furthest[first] : first : -1].argmin())
        costs[first] = budget * _ROW_COST + shared[first] + costs[ends[first]]
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(ends[cuts[-1]])
    return cuts


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
