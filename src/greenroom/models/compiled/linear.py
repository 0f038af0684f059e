"""Products by the kernels of `product.c` and `few_rows.c`. One that `rounds` has its operands in bf16."""

import ctypes

import torch
from torch import Tensor

from greenroom.models.compiled.blocks import block
from greenroom.models.compiled.structures import Linear, Matrix


def multiply(built: ctypes.CDLL, total: Tensor | None, left: Tensor, right: Tensor, rounds: bool) -> Tensor:
    """`total` plus the product, in place."""
    out = block(len(left), right.shape[1]) if total is None else total
    if out.shape != (len(left), right.shape[1]) or left.shape[1] != len(right) or not left.numel() * right.numel():
        raise ValueError(f"can't multiply {list(left.shape)} by {list(right.shape)} into {list(out.shape)}")
    built.multiply(out, Matrix.operand(left), Matrix.operand(right), total is not None, rounds)
    return out


def packed(built: ctypes.CDLL, weight: Tensor, bias: Tensor | None, rounds: bool) -> Linear:
    """With its own copy of the weight, in the layout of `multiply_few`."""
    (outputs, depth), panel = weight.shape, ctypes.c_int.in_dll(built, "panel_width").value
    cells = -(-depth // 2) if rounds else depth
    panels = Matrix.of(block(-(-outputs // panel), cells * panel))
    built.pack_whole(panels, Matrix.operand(weight.T), rounds)
    return Linear(panels, Matrix.of(None if bias is None else bias.contiguous()))


class PackedLinear:
    """A layer for few rows and no gradient."""

    def __init__(self, built: ctypes.CDLL, weight: Tensor, bias: Tensor | None, rounds: bool) -> None:
        self._built, self._rounds, (self._outputs, self._depth) = built, rounds, weight.shape
        self._layer = packed(built, weight, bias, rounds)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self._depth or inputs.dtype is not torch.float32 or not inputs.is_cpu:
            raise ValueError(f"expected fp32 rows of {self._depth} on the CPU, got {inputs.type()} {inputs.shape}")
        out, rows = inputs.new_empty((*inputs.shape[:-1], self._outputs)), inputs.contiguous().view(-1, self._depth)
        if len(rows):
            room = torch.empty_like(rows) if self._rounds else None
            self._built.multiply_few(out.view(-1, self._outputs), rows, self._layer.panels, self._layer.bias, room, 0)
        return out
