"""Matrix multiplication for linear layers.

On x86, PyTorch gives fp32 products to MKL, which is slow on few rows, and leaves AMD's AVX-512 unused. oneDNN, which
PyTorch also ships, does better at both, but only through private operators. They appear in this file alone, and
`F.linear` is the fallback.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from greenroom.models.compiled.library import library
from greenroom.models.compiled.linear import PackedLinear, multiply

Linear = Callable[[Tensor], Tensor]

_SMALLEST_WEIGHT = 2**16  # below this, a special kernel's cost per call outweighs its speed
_DECODE_ROWS = 16  # a hint for the packed layout; any number of rows works with it


@cache
def has_onednn() -> bool:
    operators = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(hasattr(torch.ops.mkldnn, name) for name in operators)
    )


def _onednn_packs(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def widened(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@dataclass(frozen=True)
class Products:
    """For callers that do their own backward pass. In half precision, torch's own products are oneDNN's already."""

    kernel: str  # "torch", "onednn" or "compiled"
    rounds: bool = False  # the compiled kernel's operands, to bf16
    widens: bool = False  # operands in half precision can give their sums in fp32, as only CUDA offers

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_special(rows, weight):
            return F.linear(rows, weight, bias)
        if self.kernel == "onednn":
            return _onednn(rows, weight, bias)
        product = self.added(None, rows, weight.T)
        return product if bias is None else product.add_(bias)

    def logits(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`linear`, not rounded if that can be avoided."""
        if not self.widens:
            return self.linear(rows, weight, bias)
        product = widened(None, rows, weight.T)
        return product if bias is None else product.add_(bias)

    def added(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        """`total` plus the product, in place."""
        special = self.is_special(left, right)
        if special and self.kernel == "compiled" and (built := library()):
            return multiply(built, total, left, right, self.rounds)
        if not special and total is not None and total.dtype == right.dtype:
            return total.addmm_(left, right)
        product = _onednn(left, right.T) if special and has_onednn() else left @ right
        return product if total is None else total.add_(product)

    def summed(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        """`added`, for a total in fp32."""
        return widened(total, left, right) if self.widens else self.added(total, left, right)

    def is_special(self, left: Tensor, right: Tensor) -> bool:
        large = right.numel() >= (1 if self.rounds else _SMALLEST_WEIGHT) and left.numel() > 0
        return self.kernel != "torch" and large and left.dtype == right.dtype == torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.products = products
        return products.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (_, for_rows, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            ctx.products.added(None, gradient, weight) if for_rows else None,
            ctx.products.added(None, gradient.T, rows) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def frozen_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, kernel: str, rounds: bool = False) -> Linear:
    """A layer for many small calls with no gradient: its weight is cast and laid out for the kernel just once."""
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    if kernel == "compiled" and dtype == torch.float32 and (built := library()):
        return PackedLinear(built, weight, bias, rounds)
    if kernel != "torch" and weight.numel() >= _SMALLEST_WEIGHT and has_onednn() and _onednn_packs(dtype):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _DECODE_ROWS)
        return lambda inputs: _onednn(inputs.to(dtype), packed, bias)
    return partial(F.linear, weight=weight, bias=bias)


def side_by_side(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """One layer that does the work of several with the same input."""
    if len(weights) == 1:
        return weights[0], biases[0]
    filled = [each.new_zeros(len(each)) if bias is None else bias for each, bias in zip(weights, biases, strict=True)]
    return torch.cat(list(weights)), None if all(bias is None for bias in biases) else torch.cat(filled)


def linear_layers(model: nn.Module) -> list[nn.Module]:
    """Plain ones only: a subclass may compute something else."""
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight), layer.bias


def linear_forward(products: Products, layer: nn.Module, inputs: Tensor) -> Tensor:
    weight, bias = weight_and_bias(layer)
    if torch.is_autocast_enabled("cpu") or not products.is_special(inputs, weight):
        return F.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    return _Linear.apply(products, rows, weight, bias).view(*inputs.shape[:-1], -1)


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give these modules other forward methods for a while. The model's structure and names stay as they are."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in before.items():
            vars(module).pop("forward", None)
            if earlier is not None:
                vars(module)["forward"] = earlier
