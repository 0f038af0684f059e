"""The start-up check that decides between the tuned path and the stock one. Slow and right beats fast and wrong."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.models.attention import Layer, Layout
from greenroom.models.cuda_probe import LayerCall, confirm_cuda_paths
from greenroom.models.decoders import decodes, decoding
from greenroom.models.networks import Network, PolicyNetwork
from greenroom.models.packing import Query, Row, pack

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the outputs' spread. fp32 rounding comes to about 1e-5
_RECURRENT_KEYS = ("conv_kernel", "mamba_d_conv", "state_size", "lru_width")


def choose_path(name: str, network: Network) -> None:
    calls: list[LayerCall] = []
    reason = unprobeable(network.backbone.config) or _disagreement(network, calls)
    network.use_tuned_path(reason is None)
    if reason is None:
        probed_as_llama = network.runs_as_llama
        confirm_cuda_paths(name, network, calls)
        if network.runs_as_llama != probed_as_llama:  # without Triton it has transformers' layers, which are untried
            choose_path(name, network)
    else:
        log.warning("The %s runs on transformers' stock forward pass, which is slower: %s.", name, reason)
        if decodes(network) and not _stock_cache_agrees(network):
            network.trusts_cache = False
            log.warning("transformers' cache gives other results for this model, so the %s samples with none.", name)


def unprobeable(config: PreTrainedConfig) -> str | None:
    """What the tuned path doesn't handle, and a short probe might not see."""
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if any(getattr(config, key, None) for key in _RECURRENT_KEYS):
        return "it has recurrent layers"
    if getattr(config, "index_topk", None):
        return "its attention is sparse"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    return "its RoPE changes with length" if kinds & {"dynamic", "longrope"} else None


class _Witness:
    """Notes what each layer asks for."""

    def __init__(self, layout: Layout, calls: list[LayerCall]) -> None:
        self._layout, self._calls = layout, calls

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._calls.append(LayerCall(layer, tuple((each.shape[1], each.shape[3]) for each in (query, key, value))))
        return self._layout.attend(layer, query, key, value)


@contextmanager
def _probing(network: Network) -> Iterator[tuple[Row, Tensor]]:
    """A few short sequences, and what the stock forward pass makes of them."""
    tokens = np.random.default_rng(0).integers(network.backbone.config.get_text_config().vocab_size, size=13).tolist()
    sequences = [tokens[:7], tokens[:3] + tokens[7:9], tokens[9:]]
    row = next(pack([Query(each, [len(each) - 2, len(each) - 1]) for each in sequences], len(tokens)))
    compute = network.compute
    # Half precision's rounding would hide a real difference.
    network.compute = replace(compute.exact(), varlen=False, graphs=False)
    try:
        with torch.no_grad():
            network.use_tuned_path(False)
            yield row, _outputs(network, network.features(row))
    finally:
        network.compute = compute
        network.shards.abandon_pass()


def _disagreement(network: Network, calls: list[LayerCall]) -> str | None:
    with _probing(network) as (row, expected):
        network.use_tuned_path(True)
        witness = _Witness(network.compute.layout(row), calls)
        try:
            if not _close(_outputs(network, network.features(row, witness)), expected):
                return "packed rows give other results"
            if decodes(network) and not _close(_decode(network, row), expected):
                return "cached decoding gives other results"
        except Exception as error:  # a family that we have never met can fail in any way
            return f"the tuned path raised {error!r}"
    masked = _slides(network.backbone.config.get_text_config()) and all(call.layer.window is None for call in calls)
    return "it applies its sliding window through a mask" if masked else None


def _stock_cache_agrees(policy: PolicyNetwork) -> bool:
    with _probing(policy) as (row, expected), suppress(Exception):
        return _close(_decode(policy, row), expected)
    return False


def _outputs(network: Network, features: Tensor) -> Tensor:
    # A fresh value head says 0 whatever it is given, so a critic is judged by its features.
    return network.frozen_head()(features).log_softmax(-1) if isinstance(network, PolicyNetwork) else features


def _decode(policy: PolicyNetwork, row: Row) -> Tensor:
    sequences = [[row.tokens[place] for place in branch.path] for branch in row.branches]
    with decoding(policy, len(sequences), len(row)) as decoder:
        logits = decoder.admit([each[:-1] for each in sequences]), decoder.extend([each[-1] for each in sequences])
    return torch.stack(logits, dim=1).flatten(0, 1).log_softmax(-1)


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.std())


def _slides(config: PreTrainedConfig) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    return bool(getattr(config, "sliding_window", None)) and getattr(config, "use_sliding_window", True)
