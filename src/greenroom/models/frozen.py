"""Faster stand-ins for a model's layers, which hold for as long as its weights don't change."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.models.attention import Layout
from greenroom.models.kernels import Linear, frozen_linear, side_by_side
from greenroom.models.llama import attention_of, norms, projections
from greenroom.models.lora import merged_weights
from greenroom.models.networks import Compute
from greenroom.models.rowwise import Rowwise

# Projections that read the same input, by the names that most families give them.
_SIBLINGS = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}


def frozen_forwards(backbone: nn.Module, compute: Compute) -> dict[nn.Module, Linear]:
    names = {module: name.rpartition(".") for name, module in backbone.named_modules()}

    def family(found: tuple[nn.Module, Tensor, Tensor | None]) -> tuple[str, str]:
        parent, _, name = names[found[0]]
        return parent, _SIBLINGS.get(name, name)

    forwards: dict[nn.Module, Linear] = {}
    for _, siblings in groupby(merged_weights(backbone), family):
        layers, weights, biases = zip(*siblings, strict=True)
        forwards |= zip(layers, _projections(weights, biases, compute), strict=True)
    modules: list[Any] = list(names)
    plain = [each for each in modules if hasattr(each, "variance_epsilon") and _is_plain_rms_norm(each.__class__)]
    return forwards | {norm: partial(_rms_norm, norm.weight, norm.variance_epsilon, norm.forward) for norm in plain}


def frozen_llama_layers(backbone: Any, rowwise: Rowwise) -> dict[nn.Module, Callable[..., Tensor]]:
    """Goes with `frozen_forwards`, and halves the kernels of a decode step on CUDA."""
    return {layer: partial(_llama_layer, rowwise, layer) for layer in backbone.layers}


def _llama_layer(
    rowwise: Rowwise,
    layer: Any,
    hidden_states: Tensor,
    *,
    position_embeddings: Sequence[Tensor],
    greenroom_layout: Layout,
    **_: Any,
) -> Tensor:
    def normed(inputs: Tensor, norm: Any) -> Tensor:
        rows = inputs.reshape(-1, len(norm.weight)).contiguous()
        return rowwise.normalize(rows, norm.weight, norm.variance_epsilon).view(inputs.shape)

    query, key, value, output, gate, up, down = projections(layer)
    before_attention, *of_heads, before_mlp = norms(layer)
    hidden, attention = hidden_states.flatten(0, 1), layer.self_attn
    cosines, sines = (each.flatten(0, 1) for each in position_embeddings)

    inputs = normed(hidden, before_attention)
    states = [query(inputs), key(inputs), value(inputs)]
    for index, norm in enumerate(of_heads):
        heads = states[index] if norm is None else normed(states[index], norm)
        states[index] = rowwise.rotate(heads, cosines, sines, 1)
    by_head = (each.view(*hidden_states.shape[:2], -1, attention.head_dim).transpose(1, 2) for each in states)
    attended = greenroom_layout.attend(attention_of(layer), *by_head).transpose(1, 2).reshape(len(hidden), -1)

    hidden = hidden + output(attended)
    inputs = normed(hidden, before_mlp)
    return (hidden + down(rowwise.gate(gate(inputs), up(inputs)))).view_as(hidden_states)


@cache
def _is_plain_rms_norm(kind: Any) -> bool:
    """By its results, since families give one name to different things: Gemma's scales by 1 + weight."""
    if not kind.__name__.endswith("RMSNorm"):
        return False
    inputs, weight = torch.linspace(-1, 2, 8)[None], torch.linspace(1, 2, 8)
    with suppress(Exception), torch.no_grad():
        norm = kind(8)
        norm.weight.copy_(weight)
        return torch.allclose(norm(inputs), torch.rms_norm(inputs, [8], weight, norm.variance_epsilon))
    return False


def _rms_norm(weight: Any, epsilon: Any, stock: Linear, inputs: Tensor) -> Tensor:
    """One call in place of eight."""
    return torch.rms_norm(inputs, weight.shape, weight, epsilon) if inputs.dtype is weight.dtype else stock(inputs)


@torch.no_grad()
def _projections(weights: Sequence[Tensor], biases: Sequence[Tensor | None], compute: Compute) -> list[Linear]:
    freeze = partial(frozen_linear, dtype=compute.dtype, kernel=compute.decode_kernel, rounds=compute.products.rounds)
    if len(weights) == 1 or len({each.shape[1] for each in weights}) > 1:
        return list(map(freeze, weights, biases))
    fused = _Fused(freeze(*side_by_side(weights, biases)), [len(weight) for weight in weights])
    return [partial(fused.part, index) for index in range(len(weights))]


class _Fused:
    """Several projections in one product. The first to be called computes them all."""

    def __init__(self, together: Linear, widths: list[int]) -> None:
        self._together, self._widths = together, widths
        self._inputs: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._waiting:
            self._waiting = dict(enumerate(self._together(inputs).split_with_sizes(self._widths, -1)))
        found = self._waiting.pop(index)
        self._inputs = inputs if self._waiting else None
        return found
