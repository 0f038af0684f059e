"""Matrix multiplication for linear layers.

On x86, PyTorch gives fp32 products to MKL, which leaves AMD's AVX-512 unused and is slow on few rows. oneDNN, which
PyTorch also ships, does better at both, but only through private operators. They appear in this file alone, and
`F.linear` is the fallback.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from greenroom.models import few_rows

Linear = Callable[[Tensor], Tensor]

_SMALLEST_WEIGHT = 2**16  # below this, a special kernel's cost per call outweighs its speed
_DECODE_ROWS = 16  # a hint for the packed layout; any number of rows works with it


def has_onednn() -> bool:
    operators = ("_linear_pointwise", "_reorder_linear_weight")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(hasattr(torch.ops.mkldnn, name) for name in operators)
    )


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            _onednn(gradient, weight.T) if for_inputs else None,
            _onednn(rows.T, inputs.reshape(len(rows), -1).contiguous().T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool) -> Tensor:
    """`F.linear`, for callers that do their own backward pass. In half precision it is oneDNN's already."""
    fast = onednn and weight.numel() >= _SMALLEST_WEIGHT and weight.dtype == torch.float32
    return _onednn(inputs, weight, bias) if fast else F.linear(inputs, weight, bias)


def frozen_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, kernel: str) -> Linear:
    """A layer for many small calls with no gradient: its weight is cast and laid out for the kernel just once."""
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    if kernel != "torch" and weight.numel() >= _SMALLEST_WEIGHT:
        if kernel == "compiled" and dtype == torch.float32 and (built := few_rows.library()):
            return few_rows.PackedLinear(built, weight, bias)
        if dtype != torch.float16 and has_onednn():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _DECODE_ROWS)
            return lambda inputs: _onednn(inputs.to(dtype), packed, bias)
    return partial(F.linear, weight=weight, bias=bias)


def linear_layers(model: nn.Module) -> list[nn.Module]:
    """Plain ones only: a subclass may compute something else."""
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight), layer.bias


def onednn_forward(layer: nn.Module, inputs: Tensor) -> Tensor:
    weight, bias = weight_and_bias(layer)
    if weight.numel() >= _SMALLEST_WEIGHT and inputs.numel() and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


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
