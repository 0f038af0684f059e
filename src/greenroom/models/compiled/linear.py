"""Products by the kernels of `product.c` and `few_rows.c`. One that `rounds` has its operands in bf16."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from greenroom.models.compiled.matrix import Matrix


def multiply(built: ctypes.CDLL, total: Tensor | None, left: Tensor, right: Tensor, rounds: bool) -> Tensor:
    """`total` plus the product, in place."""
    out = left.new_empty(len(left), right.shape[1]) if total is None else total
    if out.shape != (len(left), right.shape[1]) or left.shape[1] != len(right) or not left.numel() * right.numel():
        raise ValueError(f"can't multiply {list(left.shape)} by {list(right.shape)} into {list(out.shape)}")
    built.multiply(out, Matrix.operand(left), Matrix.operand(right), total is not None, rounds)
    return out


class PackedLinear:
    """A layer for few rows and no gradient. It holds its own copy of the weight, in the kernel's layout."""

    def __init__(self, built: ctypes.CDLL, weight: Tensor, bias: Tensor | None, rounds: bool) -> None:
        panel = ctypes.c_int.in_dll(built, "panel_width").value
        self._kernel, self._rounds, (self._outputs, self._depth) = built.multiply_few, rounds, weight.shape
        cells = -(-self._depth // 2) if rounds else self._depth
        self._panels = Matrix.of(weight.new_empty(-(-self._outputs // panel), cells * panel))
        self._bias = Matrix.of(None if bias is None else bias.contiguous())
        built.pack_whole(self._panels, Matrix.operand(weight.T), rounds)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self._depth or inputs.dtype is not torch.float32 or not inputs.is_cpu:
            raise ValueError(f"expected fp32 rows of {self._depth} on the CPU, got {inputs.type()} {inputs.shape}")
        out, rows = inputs.new_empty((*inputs.shape[:-1], self._outputs)), inputs.contiguous().view(-1, self._depth)
        if len(rows):
            self.call(Matrix.of(out.view(-1, self._outputs)), Matrix.of(rows), torch.empty_like(rows))()
        return out

    def call(self, out: Matrix, inputs: Matrix, room: Tensor, add: bool = False) -> Callable[[], None]:
        """A call that can be made many times, on whatever the two hold by then. `room` is as large as `inputs`."""
        for_cells = Matrix.of(room if self._rounds else None)
        return partial(self._kernel, out, inputs, self._panels, self._bias, for_cells, add)
