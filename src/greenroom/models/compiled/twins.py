"""Sequences that begin alike, and are admitted together, read that part of the cache in one slot: their twin's.

So it comes from main memory once. A twin is its own twin too, and no other in its group shares more than it does.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from greenroom.models.packing import tree


class Twin(NamedTuple):
    slot: int
    shared: int  # tokens


def twins_of(sequences: Sequence[Sequence[int]], first_slot: int) -> list[Twin]:
    branches = tree(sequences).branches
    order, alike = [each.index for each in branches], np.array([each.shared for each in branches[1:]])
    alone = [Twin(first_slot + index, len(each)) for index, each in enumerate(sequences)]
    twins = list(alone)
    for place, (before, index) in enumerate(pairwise(order)):
        ahead = np.minimum.accumulate(alike[place:])  # what each from here on has in common with `before`
        # A new group around `before` shares more tokens, but needs its own copy of those that are shared already.
        if (ahead - twins[before].shared).clip(min=0).sum() > twins[before].shared:
            twins[before] = alone[before]
        twins[index] = Twin(twins[before].slot, min(twins[before].shared, int(ahead[0])))
    return twins


def regrouped(twins: Sequence[Twin]) -> list[Twin]:
    """For when slots have moved. Of those that had one twin, the one that shares most takes its place."""
    heirs = {twins[slot].slot: slot for slot in sorted(range(len(twins)), key=lambda slot: twins[slot].shared)}
    return [Twin(heirs[each.slot], each.shared) for each in twins]
