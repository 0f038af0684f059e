"""Each kernel alone, at a model's shapes, beside torch's own. The layers around them are probed in fp32."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from greenroom.models import kernels
from greenroom.models.attention import Layer
from greenroom.models.cache import Cache, DecodeStep
from greenroom.models.decoders import decodes
from greenroom.models.networks import Network
from greenroom.models.rowwise import Rowwise

Trial = tuple[str, Iterable[Tensor], Iterable[Tensor]]  # what was tried, its results, and the right ones

_POSITIONS = [0, 5, 70, 200]  # of a decode step's rows
_ROWS, _WORDS = len(_POSITIONS), 64


def triton_trials(network: Network, layer: Layer, shapes: Sequence[tuple[int, int]]) -> Iterator[Trial]:
    """`shapes` are the heads and the width of the layer's queries, keys and values."""
    compute, config, generator = network.compute, network.backbone.config, torch.Generator().manual_seed(0)

    def half(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(compute.device, compute.dtype)

    def full(*shape: int) -> Tensor:
        return half(*shape).float()

    def rowwise(name: str, *arguments: Any) -> Trial:
        copies = [each.to(torch.float32, copy=True) if torch.is_tensor(each) else each for each in arguments]
        return f"`{name}`", getattr(compute.rowwise(), name)(*arguments), getattr(Rowwise(), name)(*copies)

    left, right = half(_ROWS, _WORDS), half(_WORDS, _WORDS)
    twice = kernels.widened(kernels.widened(None, left, right), left, right)
    yield "a product with fp32 sums", twice, 2 * left.float() @ right.float()
    yield rowwise("summarize", full(_ROWS, _WORDS))
    yield rowwise("weigh_probs", full(_ROWS, _WORDS), full(_ROWS), full(_ROWS), full(_ROWS))
    if not network.runs_as_llama:
        return

    (heads, width), hidden, inner = shapes[0], config.hidden_size, config.intermediate_size
    yield rowwise("normalize", full(_ROWS, hidden), full(hidden), 1e-6)
    yield rowwise("normalize_back", half(_ROWS, hidden), full(_ROWS, hidden), full(hidden), 1e-6)
    yield rowwise("rotate", half(_ROWS, heads * width), full(_ROWS, width), full(_ROWS, width), 1)
    yield rowwise("gate", half(_ROWS, inner), half(_ROWS, inner))
    yield rowwise("gate_back", half(_ROWS, inner), half(_ROWS, inner), half(_ROWS, inner))
    if decodes(network):
        from greenroom.models.triton.cached_attention import TritonDecodeStep

        cache, positions = Cache(_ROWS, max(_POSITIONS) + 1, compute.device), compute.ids(_POSITIONS)
        new = [half(_ROWS, heads, 1, width) for heads, width in shapes]
        for store in cache.stores(layer, *new[1:]):
            store.copy_(half(*store.shape))
        found = TritonDecodeStep(cache, positions).attend(layer, *new)
        yield "cached attention", found, DecodeStep(cache, positions, 0, max(_POSITIONS)).attend(layer, *new)
