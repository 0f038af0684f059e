"""A network with a place on the stage, and passes over it that need no gradient."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from greenroom.errors import RunError
from greenroom.learner.placement import Stage
from greenroom.models.networks import Network
from greenroom.models.packing import Query, Row, pack

log = logging.getLogger(__name__)

NetworkT = TypeVar("NetworkT", bound=Network)
Result = TypeVar("Result")

_FEWEST_TOKENS = 16


class Role(Generic[NetworkT]):
    def __init__(self, name: str, network: NetworkT, stage: Stage) -> None:
        self.name, self.network, self._stage = name, network, stage

    def tensors(self) -> Iterator[Tensor]:
        yield from self.network.module.parameters()
        yield from self.network.module.buffers()

    def take_stage(self) -> None:
        self._stage.bring(self)

    def _rows(self, queries: Sequence[Query]) -> Iterator[Row]:
        return pack(queries, self.network.compute.row_tokens)

    def _read(self, queries: Sequence[Query], outputs: Callable[[Row], Tensor]) -> list[list[float]]:
        """Each query's outputs, given a function that computes a whole row's."""

        @torch.no_grad()
        def read_all() -> list[list[float]]:
            found = {}
            for row in self._rows(queries):
                found |= by_query(row, outputs(row))
            return [found[index] for index in range(len(queries))]

        self.take_stage()
        return self._within_memory(read_all)

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and start it again with smaller micro-batches for as long as memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            compute = self.network.compute
            if compute.row_tokens // 2 < _FEWEST_TOKENS:
                raise RunError(
                    f"The {self.name} runs out of memory on a single episode. "
                    "Try offload=true, LoRA, or a lower rollout.max_new_tokens."
                )
            self.network.compute = replace(compute, row_tokens=compute.row_tokens // 2)
            log.warning(
                "The %s ran out of memory; its micro-batches now have %d tokens.", self.name, compute.row_tokens // 2
            )


def by_query(row: Row, outputs: Tensor) -> dict[int, list[float]]:
    parts = outputs.detach().cpu().split([len(branch.wanted) for branch in row.branches])
    return {branch.index: part.tolist() for branch, part in zip(row.branches, parts, strict=True)}


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
