"""A Llama's decode step as a list of kernel calls, made once. transformers' layers would add half as much again."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.models.cache import Cache
from greenroom.models.compiled.attention import rooms, settings
from greenroom.models.compiled.linear import PackedLinear
from greenroom.models.compiled.matrix import Matrix
from greenroom.models.kernels import side_by_side
from greenroom.models.llama import attention_of, projections
from greenroom.models.lora import merged_weights

Call = Callable[[], None]


class LlamaStep:
    """It holds copies of the weights and the addresses of the cache, so it lasts for one decoder."""

    def __init__(self, built: ctypes.CDLL, backbone: Any, cache: Cache, rounds: bool) -> None:
        self._built, self._backbone, self._cache, self._rounds = built, backbone, cache, rounds
        config, self._width = backbone.config, backbone.layers[0].self_attn.head_dim
        queries, keys = config.num_attention_heads * self._width, config.num_key_value_heads * self._width
        self._views: dict[tuple[int, int], Matrix] = {}
        self._sequences = torch.zeros(cache.slots, 3, dtype=torch.long)  # as in attention.c
        self._rooms = Matrix.of(rooms((queries // keys, cache.capacity)))
        self._hidden, self._normed = self._buffers(config.hidden_size, config.hidden_size)
        self._angles = self._buffers(self._width, self._width)
        self._state_widths = [queries, keys, keys]
        self._states, self._attended = self._buffers(sum(self._state_widths), queries)
        widest_inputs = max(config.hidden_size, config.intermediate_size, queries)
        self._opened, self._cells = self._buffers(2 * config.intermediate_size, widest_inputs)
        self._calls = [call for layer in backbone.layers for call in (*self._attention(layer), *self._mlp(layer))]
        self._calls.append(self._norm(self._normed, self._hidden, backbone.norm))

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        live = len(tokens)
        if positions.max() >= self._cache.capacity:
            raise IndexError("a sequence has outgrown its slot")
        self._hidden[:live], self._sequences[:live, 0] = self._backbone.embed_tokens(tokens), positions
        for buffer, angles in zip(self._angles, self._backbone.rotary_emb(self._hidden, positions[None]), strict=True):
            buffer[:live] = angles[0]
        for view in self._views.values():
            view.rows = live
        for call in self._calls:
            call()
        return self._normed[:live]

    def pair_up(self, beginnings: Sequence[tuple[int, ...]]) -> None:
        """Live sequences that began alike all read that part of the cache in the first one's slot."""
        firsts: dict[tuple[int, ...], int] = {}
        twins = [(firsts.setdefault(each, slot), len(each)) for slot, each in enumerate(beginnings)]
        self._sequences[: len(twins), 1:] = torch.tensor(twins).view(len(twins), 2)

    def _attention(self, layer: Any) -> Iterator[Call]:
        built, live, (*inward, outward) = self._built, self._live, projections(layer)[:4]
        queries, keys, values = self._states.split_with_sizes(self._state_widths, dim=1)
        yield self._norm(self._normed, self._hidden, layer.input_layernorm)
        yield self._linear(self._states, self._normed, *inward)
        for states, name in [(queries, "q_norm"), (keys, "k_norm")]:
            if hasattr(layer.self_attn, name):
                yield self._norm(states, states, getattr(layer.self_attn, name))
        turned = self._states[:, : -values.shape[1]]
        yield partial(built.rotate, *map(live, (turned, turned, *self._angles)), 1)
        attention, by_head = attention_of(layer), keys.view(self._cache.slots, -1, 1, self._width)
        stores = [Matrix.of(each.flatten(2).flatten(0, 1)) for each in self._cache.stores(attention, by_head, by_head)]
        how = self._sequences.data_ptr(), settings(attention, self._width), self._rooms
        yield partial(built.attend_cached, *map(live, (self._attended, queries, keys, values)), *stores, *how)
        yield self._linear(self._hidden, self._attended, outward, add=True)

    def _mlp(self, layer: Any) -> Iterator[Call]:
        (gates, ups), (gate, up, down) = self._opened.chunk(2, dim=1), projections(layer)[4:]
        yield self._norm(self._normed, self._hidden, layer.post_attention_layernorm)
        yield self._linear(self._opened, self._normed, gate, up)
        yield partial(self._built.gate, *map(self._live, (gates, gates, ups)))
        yield self._linear(self._hidden, gates, down, add=True)

    def _norm(self, out: Tensor, inputs: Tensor, norm: Any) -> Call:
        weight = Matrix.of(norm.weight)
        return partial(self._built.normalize, self._live(out), self._live(inputs), weight, norm.variance_epsilon)

    def _linear(self, out: Tensor, inputs: Tensor, *layers: nn.Module, add: bool = False) -> Call:
        """Several layers give their results side by side, in one product."""
        _, weights, biases = zip(*(found for layer in layers for found in merged_weights(layer)), strict=True)
        packed = PackedLinear(self._built, *side_by_side(weights, biases), self._rounds)
        return packed.call(self._live(out), self._live(inputs), self._cells, add)

    def _buffers(self, *widths: int) -> list[Tensor]:
        return [torch.empty(self._cache.slots, width, dtype=torch.float32) for width in widths]

    def _live(self, buffer: Tensor) -> Matrix:
        """A view that each step cuts down to the live sequences."""
        return self._views.setdefault((buffer.data_ptr(), buffer.shape[1]), Matrix.of(buffer))
