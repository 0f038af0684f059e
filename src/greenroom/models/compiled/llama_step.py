"""A Llama's decode step as a list of kernel calls, made once. transformers' layers would add half as much again."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.models.cache import Cache
from greenroom.models.compiled.attention import rooms, settings
from greenroom.models.compiled.library import Matrix
from greenroom.models.compiled.linear import PackedLinear
from greenroom.models.llama import attention_of, projections
from greenroom.models.lora import merged_weights

Call = Callable[[], None]


class LlamaStep:
    """It holds copies of the weights and the addresses of the cache, so it lasts for one decoder."""

    def __init__(self, built: ctypes.CDLL, backbone: Any, cache: Cache) -> None:
        self._built, self._backbone, self._cache = built, backbone, cache
        config, self._width = backbone.config, backbone.layers[0].self_attn.head_dim
        queries, keys = config.num_attention_heads * self._width, config.num_key_value_heads * self._width
        self._views: list[tuple[Matrix, int]] = []  # and how many of its rows a sequence has
        self._positions = torch.zeros(cache.slots, dtype=torch.long)
        self._rooms = Matrix.of(rooms((queries // keys, cache.capacity)))
        self._hidden, self._normed = self._buffers(config.hidden_size, config.hidden_size)
        self._angles = self._buffers(self._width, self._width)
        self._states = self._buffers(queries, keys, keys, queries)
        self._opened = self._buffers(config.intermediate_size, config.intermediate_size)
        self._calls = [call for layer in backbone.layers for call in (*self._attention(layer), *self._mlp(layer))]
        self._calls.append(self._norm(self._normed, self._hidden, backbone.norm))

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        live = len(tokens)
        if positions.max() >= self._cache.capacity:
            raise IndexError("a sequence has outgrown its slot")
        self._hidden[:live], self._positions[:live] = self._backbone.embed_tokens(tokens), positions
        for buffer, angles in zip(self._angles, self._backbone.rotary_emb(self._hidden, positions[None]), strict=True):
            buffer[:live] = angles[0]
        for view, rows in self._views:
            view.rows = rows * live
        for call in self._calls:
            call()
        return self._normed[:live]

    def _attention(self, layer: Any) -> Iterator[Call]:
        built, live, (*states, attended) = self._built, self._live, self._states
        *inward, outward = projections(layer)[:4]
        yield self._norm(self._normed, self._hidden, layer.input_layernorm)
        yield from (self._linear(each, self._normed, linear) for each, linear in zip(states, inward, strict=True))
        for each, name in zip(states, ["q_norm", "k_norm"], strict=False):
            if hasattr(layer.self_attn, name):
                yield self._norm(each.view(-1, self._width), each.view(-1, self._width), getattr(layer.self_attn, name))
            yield partial(built.rotate, *map(live, (each, each, *self._angles)), 1)
        attention, by_head = attention_of(layer), states[1].view(self._cache.slots, -1, 1, self._width)
        stores = [Matrix.of(each.flatten(2).flatten(0, 1)) for each in self._cache.stores(attention, by_head, by_head)]
        how = self._positions.data_ptr(), settings(attention, self._width), self._rooms
        yield partial(built.attend_cached, *map(live, (attended, *states)), *stores, *how)
        yield self._linear(self._hidden, attended, outward, add=True)

    def _mlp(self, layer: Any) -> Iterator[Call]:
        (gates, ups), (gate, up, down) = self._opened, projections(layer)[4:]
        yield self._norm(self._normed, self._hidden, layer.post_attention_layernorm)
        yield self._linear(gates, self._normed, gate)
        yield self._linear(ups, self._normed, up)
        yield partial(self._built.gate, *map(self._live, (gates, gates, ups)))
        yield self._linear(self._hidden, gates, down, add=True)

    def _norm(self, out: Tensor, inputs: Tensor, norm: Any) -> Call:
        weight = Matrix.of(norm.weight)
        return partial(self._built.normalize, self._live(out), self._live(inputs), weight, norm.variance_epsilon)

    def _linear(self, out: Tensor, inputs: Tensor, layer: nn.Module, add: bool = False) -> Call:
        [(_, weight, bias)] = merged_weights(layer)
        return PackedLinear(self._built, weight, bias).call(self._live(out), self._live(inputs), add)

    def _buffers(self, *widths: int) -> list[Tensor]:
        return [torch.empty(self._cache.slots, width, dtype=torch.float32) for width in widths]

    def _live(self, buffer: Tensor) -> Matrix:
        """A view that each step cuts down to the live sequences."""
        for view, _ in self._views:
            if (view.data, view.columns) == (buffer.data_ptr(), buffer.shape[1]):
                return view
        self._views.append((Matrix.of(buffer), len(buffer) // self._cache.slots))
        return self._views[-1][0]
