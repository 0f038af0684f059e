"""The attention function that transformers' own model classes call on the tuned path.

It gets no mask. Whoever runs the model passes a `Layout`, which knows who may see whom: a packed row in training, a
cache in decoding. Tensors are [batch, heads, tokens, width].
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "greenroom"


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for, beyond causality."""

    module: nn.Module
    scale: float
    window: int | None  # a token sees this many tokens, itself included
    softcap: float | None


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


def attend(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """Attention under an additive mask. `causal` is for layers with no soft-capping, which no fused kernel has."""
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (layer.softcap is not None or not query.is_cpu):  # CUDA's masked kernel has no grouped heads
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if layer.softcap is None:
        grouped = key.shape[1] != query.shape[1]
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=layer.scale, enable_gqa=grouped
        )
    scores = torch.tanh(query @ key.mT * (layer.scale / layer.softcap)) * layer.softcap
    return (scores if mask is None else scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    greenroom_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module, query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    if query.dtype != value.dtype:  # under autocast, RoPE and norms hand back fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    return greenroom_layout.attend(layer, query, key, value).transpose(1, 2), None


AttentionInterface.register(NAME, _attention)


def hidden_states(backbone: nn.Module, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    output = backbone(input_ids=tokens, position_ids=positions, use_cache=False, greenroom_layout=layout)
    return output.last_hidden_state
