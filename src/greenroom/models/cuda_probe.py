"""The start-up checks of FlashAttention, Triton and graphs, each against the tuned path without it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from greenroom.models import graphs
from greenroom.models.attention import Layer, Layout
from greenroom.models.decoders import decodes, decoding
from greenroom.models.networks import Compute, Network, PolicyNetwork
from greenroom.models.packing import Query, pack
from greenroom.models.tiles import PackedLayout
from greenroom.models.triton.trials import triton_trials

log = logging.getLogger(__name__)

_SEQUENCES = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 8, 9], [1, 3], [4, 5, 6]]
_SHORT_WINDOW = 3  # the model's own is too long to show in these
_KERNEL_TOLERANCE = 0.03  # of the norm. A misplaced mask is off by tenths
_GRAPH_TOLERANCE = 1e-3  # the kernels are the same ones


@dataclass(frozen=True)
class LayerCall:
    layer: Layer
    shapes: tuple[tuple[int, int], ...]  # heads and width, of the queries, the keys and the values


def confirm_cuda_paths(name: str, network: Network, calls: Sequence[LayerCall]) -> None:
    """Switch off whichever of the three the network was given and fails with."""
    calls = _distinct(calls)
    if network.compute.varlen and (reason := _failure(partial(_check_flash, network.compute, calls))):
        network.compute = replace(network.compute, varlen=False)
        log.warning("The %s runs without FlashAttention, which is slower: %s.", name, reason)
    if network.compute.triton and (reason := _failure(partial(_check_triton, network, calls))):
        network.compute = network.compute.without_triton()
        log.warning("The %s runs without the Triton kernels, which is slower: %s.", name, reason)
    if network.compute.graphs and decodes(network) and (reason := _failure(partial(_check_graphs, network))):
        network.compute = replace(network.compute, graphs=False)
        log.warning("The %s samples without CUDA graphs, which is slower: %s.", name, reason)


def _distinct(calls: Sequence[LayerCall]) -> list[LayerCall]:
    kinds = {(call.shapes, call.layer.window, call.layer.softcap): call for call in calls}.values()
    return [LayerCall(replace(call.layer, window=call.layer.window and _SHORT_WINDOW), call.shapes) for call in kinds]


def _failure(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # each kernel, driver and family has its own way to refuse
        return f"the check raised {error!r}"


@torch.enable_grad()
def _check_flash(compute: Compute, calls: Sequence[LayerCall]) -> str | None:
    """The kernel has no fp32, and a whole model in half precision is too noisy to judge. So it is tried alone."""
    if any(call.layer.softcap is not None for call in calls):
        return "its attention is soft-capped"
    row = next(pack([Query(each, [len(each) - 1]) for each in _SEQUENCES], sum(map(len, _SEQUENCES))))
    generator = torch.Generator().manual_seed(0)
    for call in calls:
        drawn = [torch.randn(1, heads, len(row), width, generator=generator) for heads, width in call.shapes]
        states = [each.to(compute.device, compute.dtype).float().requires_grad_() for each in drawn]
        found = _output_and_gradients(compute.layout(row), call.layer, states)
        expected = _output_and_gradients(PackedLayout(row, compute.device), call.layer, states)
        if not _all_close(found, expected):
            return "it gives other results"
    return None


def _output_and_gradients(layout: Layout, layer: Layer, states: list[Tensor]) -> list[Tensor]:
    output = layout.attend(layer, *states).float()
    return [output.detach(), *torch.autograd.grad(output.square().sum(), states)]


@torch.no_grad()
def _check_triton(network: Network, calls: Sequence[LayerCall]) -> str | None:
    for name, found, expected in triton_trials(network, [call.layer for call in calls], calls[0].shapes):
        if not _all_close(found, expected):
            return f"{name} gives other results"
    return None


def _check_graphs(policy: PolicyNetwork) -> str | None:
    compute = policy.compute
    policy.compute = replace(compute, graphs=False)
    try:
        expected = _decode(policy, graphs.waiting_forbidden)
    finally:
        policy.compute = compute
    return None if _close(_decode(policy, nullcontext), expected, _GRAPH_TOLERANCE) else "they give other results"


def _decode(policy: PolicyNetwork, guard: Callable[[], AbstractContextManager[None]]) -> Tensor:
    """Several steps, since a graph that has frozen one of its inputs is still right the first time."""
    steps = policy.compute.ids([[1, 2, 3, 4], [5, 6, 7, 8], [9, 1, 5, 2]])
    with decoding(policy, len(_SEQUENCES), max(map(len, _SEQUENCES)) + len(steps)) as decoder:
        decoder.admit(_SEQUENCES)
        with guard():
            logits = torch.cat([decoder.extend(tokens) for tokens in steps])
    return logits - logits.mean(-1, keepdim=True)


def _all_close(found: Iterable[Tensor], expected: Iterable[Tensor]) -> bool:
    """Each of several tensors, or each row of one."""
    return all(_close(one.float(), other, _KERNEL_TOLERANCE) for one, other in zip(found, expected, strict=True))


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
