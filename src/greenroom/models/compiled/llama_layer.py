"""`llama.py`'s layer as one call of `llama_layer.c` each way.

Between that layer's kernels, Python runs on cold caches while the other cores wait: for a model of 135M
parameters, that is a tenth of a pass.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from greenroom.models.compiled.attention import CompiledLayout, settings
from greenroom.models.compiled.blocks import block
from greenroom.models.compiled.structures import Kept, LearningLayer, LearningNorm, Matrix, Projection, Room, carved
from greenroom.models.kernels import gradient_of
from greenroom.models.llama import attention_of, norms, projections
from greenroom.models.lora import unadapted
from greenroom.models.rowwise import RUNS, CompiledRowwise


def has_adapter(layer: Any) -> bool:
    return any(unadapted(each) is not each for each in projections(layer))


def forward(
    layer: Any,
    rounds: bool,
    hidden_states: Tensor,
    *,
    position_embeddings: Sequence[Tensor],
    greenroom_layout: CompiledLayout,
    **_: Any,
) -> Tensor:
    call = _Call(layer, rounds, greenroom_layout, [each[0] for each in position_embeddings])
    kept = torch.bfloat16 if rounds and torch.is_grad_enabled() else torch.float32
    return _Layer.apply(call, kept, hidden_states.contiguous(), *layer.parameters())


class _Call:
    """The kernels' arguments. They are made anew for each way, as a sharded layer's weights move in between."""

    def __init__(self, layer: Any, rounds: bool, layout: CompiledLayout, angles: list[Tensor]) -> None:
        self._layer, self._rounds, self._layout, self._angles = layer, rounds, layout, angles
        self.built, self._rows = layout.built, len(angles[0])
        sizes = [len(each.weight) for each in projections(layer)]
        self._queries, self._keys, _, self._hidden, self._inner, _, _ = sizes
        _, of_queries, of_keys, _ = norms(layer)
        raw = [self._queries if of_queries else 0, self._keys if of_keys else 0]
        self._kept = [*raw, *sizes[:3], self._queries, self._hidden]

    def blocks_to_keep(self) -> tuple[Tensor, Tensor]:
        return block(self._rows * sum(self._kept)), block(2, self._rows, self._inner)

    def arguments(self, states: Tensor, opened: Tensor, backward: bool) -> tuple[Any, ...]:
        layer, width = self._layer, self._layer.self_attn.head_dim
        weights = LearningLayer(
            *(_norm(each, backward) for each in norms(layer)),
            *(_projection(each, backward) for each in projections(layer)),
            *map(Matrix.of, self._angles),
            self._rounds,
        )
        attention = self._layout.work(settings(attention_of(layer), width), self._queries // self._keys)
        kept = Kept(*carved(states, self._rows, self._kept), *map(Matrix.of, opened))
        return ctypes.byref(weights), attention, kept, self._room(backward, width)

    def _room(self, backward: bool, width: int) -> Room:
        gradients = [self._hidden] * 2 + [self._queries] * 2 + [self._keys] * 2
        widths = [self._hidden, self._inner, *(gradients if backward else [])]
        parts = carved(block(self._rows * sum(widths)), self._rows, widths)
        return Room(*parts, Matrix.of(block(RUNS, max(self._hidden, width)))) if backward else Room(*parts)


def _norm(norm: Any, backward: bool) -> LearningNorm:
    if norm is None:
        return LearningNorm()
    return LearningNorm(Matrix.of(norm.weight), _gradient(norm.weight, backward), norm.variance_epsilon)


def _projection(layer: Any, backward: bool) -> Projection:
    weight, adds = layer.weight, layer.weight.grad is not None
    if backward and weight.requires_grad and not adds:
        weight.grad = block(*weight.shape)  # the product writes all of it
    # A frozen reference's matrices are widened a layer at a time, while no gradient needs the room.
    wide = weight if weight.dtype is torch.float32 else block(*weight.shape).copy_(weight)
    bias = Matrix.of(layer.bias), _gradient(layer.bias, backward)
    return Projection(Matrix.operand(wide), _gradient(weight, backward), *bias, adds)


def _gradient(parameter: Tensor | None, backward: bool) -> Matrix:
    learns = backward and parameter is not None and parameter.requires_grad
    return Matrix.of(gradient_of(parameter)) if learns and parameter is not None else Matrix()


class _Layer(torch.autograd.Function):
    """It is given the layer's parameters only so that autograd knows to call `backward`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, kept: torch.dtype, hidden: Tensor, *_: Tensor) -> Tensor:
        out, (states, opened) = block(*hidden.shape), call.blocks_to_keep()
        call.built.llama_layer(out[0], hidden[0], *call.arguments(states, opened, backward=False))
        ctx.save_for_backward(hidden, states, CompiledRowwise(call.built).cast(opened, kept))
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, (hidden, states, opened) = ctx.call, ctx.saved_tensors
        torch.autograd.graph.increment_version(states)  # it gets written over, so a second pass must be refused
        arguments = call.arguments(states, CompiledRowwise(call.built).cast(opened, torch.float32), backward=True)
        for_hidden = block(*hidden.shape)
        call.built.llama_layer_back(for_hidden[0], gradient.contiguous()[0], hidden[0], *arguments)
        return None, None, for_hidden, *(None for _ in ctx.needs_input_grad[3:])
