"""Stand-ins for two kinds of layer, which keep less for the backward pass and work it out again there.

On a CPU in fp32 they save two fifths of a Llama's activations, at the cost of no matrix product.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from greenroom.models.kernels import Linear, product

# By name, since other families' classes of this shape also clamp, scale or drop out.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_NORMS, _MLPS = ({family + kind for family in _FAMILIES} for kind in ("RMSNorm", "MLP"))


def lean_forwards(backbone: nn.Module, onednn: bool) -> dict[nn.Module, Linear]:
    forwards: dict[nn.Module, Linear] = {}
    modules: list[Any] = list(backbone.modules())
    for module in modules:
        if type(module).__name__ in _NORMS:
            forwards[module] = partial(_normed, module)
        elif type(module).__name__ in _MLPS and _is_plain(module):
            forwards[module] = partial(_gated, module, onednn)
    return forwards


def _is_plain(mlp: Any) -> bool:
    return mlp.config.hidden_act == "silu" and type(mlp.down_proj) is nn.Linear and mlp.down_proj.bias is None


def _trains_in_fp32(inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and inputs.dtype is torch.float32


def _normed(norm: Any, inputs: Tensor) -> Tensor:
    if not _trains_in_fp32(inputs):
        return type(norm).forward(norm, inputs)
    return _RmsNorm.apply(inputs, norm.weight, norm.variance_epsilon)


def _gated(mlp: Any, onednn: bool, inputs: Tensor) -> Tensor:
    if not _trains_in_fp32(inputs):
        return type(mlp).forward(mlp, inputs)
    return _GatedProjection.apply(mlp.gate_proj(inputs), mlp.up_proj(inputs), mlp.down_proj.weight, onednn)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        unit = inputs * scale
        along = gradient * unit
        for_inputs = (gradient * weight).addcmul_(unit, (along @ weight)[..., None], value=-1 / len(weight))
        return for_inputs.mul_(scale), along.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None


class _GatedProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, onednn: bool) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.onednn = onednn
        return product(silu(gate).mul_(up), weight, None, onednn)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        opened, for_weight = silu(gate), None
        if ctx.needs_input_grad[2]:
            for_weight = product(gradient.flatten(0, -2).T, (opened * up).flatten(0, -2).T, None, ctx.onednn)
        for_hidden = product(gradient, weight.T, None, ctx.onednn)
        for_up = opened.mul_(for_hidden)
        return torch.ops.aten.silu_backward(for_hidden.mul_(up), gate), for_up, for_weight, None
