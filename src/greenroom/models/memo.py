"""The sampler reads each prompt with the very weights that then train on it. A memo saves doing those products twice.

It holds one row: the first that is read without a gradient. The first pass with a gradient uses it up, so it never
outlives the weights that it came from.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from greenroom.models.kernels import Linear
from greenroom.models.packing import Row

# Gives a layer's outputs for a row's inputs, given how to compute them.
Recall = Callable[[nn.Module, Tensor, Linear], Tensor]

LEAST_SHARE = 0.25  # of a row. Picking fewer tokens out of it would take longer than computing them
_NOWHERE = -1


def afresh(_: nn.Module, inputs: Tensor, project: Linear) -> Tensor:
    return project(inputs)


class Memo:
    def __init__(self) -> None:
        self._places: dict[tuple[int, int], int] = {}  # in the row, from the place before and the token
        self._outputs: dict[nn.Module, Tensor] = {}

    def writing(self, row: Row) -> Recall:
        if self._places:
            return afresh
        self._places = {(before, row.tokens[place]): place for place, before in enumerate(_predecessors(row))}
        return self._write

    def reading(self, row: Row) -> Recall:
        sources: list[int | None] = []
        for token, before in zip(row.tokens, _predecessors(row), strict=True):
            there = _NOWHERE if before == _NOWHERE else sources[before]
            sources.append(None if there is None else self._places.get((there, token)))
        unknown = [place for place, source in enumerate(sources) if source is None]
        if len(unknown) > (1 - LEAST_SHARE) * len(row):
            return afresh
        # Any place stands in for an unknown one, until that is computed.
        return partial(
            self._read, torch.tensor([each or 0 for each in sources]), torch.tensor(unknown, dtype=torch.long)
        )

    def _write(self, layer: nn.Module, inputs: Tensor, project: Linear) -> Tensor:
        self._outputs[layer] = project(inputs)
        return self._outputs[layer]

    def _read(self, sources: Tensor, unknown: Tensor, layer: nn.Module, inputs: Tensor, project: Linear) -> Tensor:
        if layer not in self._outputs:
            return project(inputs)
        outputs = self._outputs.pop(layer).index_select(0, sources)  # which makes room as the pass needs it
        return outputs.index_copy_(0, unknown, project(inputs.index_select(0, unknown)))


def _predecessors(row: Row) -> list[int]:
    places = np.full(len(row), _NOWHERE)
    for branch in row.branches:
        places[branch.path[1:]] = branch.path[:-1]
    return places.tolist()
