"""AdamW for a table of embeddings, of which a run meets only a part.

A row that has never had a gradient has moments of zero, and only decays. So on a CPU it needs neither memory for them
nor any work. The moments keep their shape, and the results are the whole update's, up to rounding.
"""

import mmap
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")
_MOST_MET = 1 / 4  # of the rows. More take longer to pick out than the whole table takes to update


def lookup_tables(model: nn.Module) -> list[nn.Parameter]:
    """Those that train and are not also a head, which gives every row a gradient."""
    uses = [id(each) for _, each in model.named_parameters(remove_duplicate=False)]
    tables: list[Any] = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
    return [each for each in tables if each.requires_grad and uses.count(id(each)) == 1]


class Lookup:
    def __init__(self, table: nn.Parameter) -> None:
        self._table, self._met = table, torch.zeros(len(table), dtype=torch.bool)

    def moment(self, stored: Tensor | None = None) -> Tensor:
        """Zeros, or a copy of a checkpoint's. The system gives it a page only where it is written."""
        pages = mmap.mmap(-1, self._table.nbytes, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # where there are no huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        moment = torch.frombuffer(pages, dtype=self._table.dtype).view_as(self._table)
        if stored is not None:
            self._met |= (rows := _is_written(stored))
            moment[rows] = stored[rows]
        return moment

    @torch.no_grad()
    def descend(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Called before the optimizer's step. It uses up the table's gradient, unless that step would be faster."""
        table, state, [settings] = self._table, optimizer.state[self._table], optimizer.param_groups
        if table.grad is None or self._is_mostly_met():
            return
        self._met |= _is_written(table.grad)
        if self._is_mostly_met():
            return
        rows, wholes = self._met.nonzero()[:, 0], [table, *(state[name] for name in MOMENTS)]
        weights, first, second = parts = [each.index_select(0, rows) for each in wholes]
        beta1, beta2 = settings["betas"]
        how = {name: settings[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        adamw([weights], [table.grad[rows]], [first], [second], [], [state["step"]], beta1=beta1, beta2=beta2, **how)
        if settings["weight_decay"]:
            table.mul_(1 - settings["lr"] * settings["weight_decay"])
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)
        table.grad = None

    def _is_mostly_met(self) -> bool:
        return int(self._met.sum()) > _MOST_MET * len(self._met)


def _is_written(rows: Tensor) -> Tensor:
    return (rows.amax(1) != 0) | (rows.amin(1) != 0)  # `any` would copy them first
