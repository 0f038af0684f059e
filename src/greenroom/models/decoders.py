"""Next-token logits for a changing set of sequences, on the tuned path and on the stock one."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor
from transformers import Cache as StockCache

from greenroom.models import attention, graphs, kernels
from greenroom.models.cache import Cache, DecodeStep, Prefill
from greenroom.models.compiled.library import library
from greenroom.models.compiled.llama_step import LlamaStep
from greenroom.models.compiled.twins import Twin, regrouped, twins_of
from greenroom.models.frozen import frozen_forwards, frozen_llama_layers
from greenroom.models.networks import Network, PolicyNetwork
from greenroom.models.packing import Query, pack

Tokens = Sequence[int] | Tensor

_FEWEST_ROWS, _SHORTEST_SPAN = 8, 256  # a GPU gains nothing from less


class Decoder(Protocol):
    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Put these after the live sequences, and return their logits."""

    def extend(self, tokens: Tokens) -> Tensor:
        """Give each live sequence one more token, and return the logits after it."""

    def keep(self, slots: Sequence[int]) -> None:
        """Go on with only these sequences, in this order."""


def decodes(network: Network) -> TypeGuard[PolicyNetwork]:
    """A sharded policy never does: a whole copy samples for it."""
    return isinstance(network, PolicyNetwork) and network.shards.world.size == 1


@contextmanager
def decoding(policy: PolicyNetwork, slots: int, capacity: int) -> Iterator[Decoder]:
    """A decoder for `slots` sequences of up to `capacity` tokens. The weights must not change meanwhile."""
    if not policy.tuned:
        yield StockDecoder(policy)
        return
    compute = policy.compute
    if policy.runs_as_llama and compute.decode_kernel == "compiled" and (built := library()):
        yield LlamaDecoder(built, policy, slots, capacity)
        return
    kind = BucketedDecoder if compute.graphs or compute.device.type == "cuda" else TunedDecoder
    layers = {}
    if policy.runs_as_llama and compute.triton:
        layers = frozen_llama_layers(policy.backbone, compute.rowwise())
        kind = TritonDecoder if compute.launches_triton else kind
    with kernels.replaced_forwards({**frozen_forwards(policy.backbone, compute), **layers}):
        yield kind(policy, slots, capacity)


class TunedDecoder:
    _masks_cache = True

    def __init__(self, policy: PolicyNetwork, slots: int, capacity: int) -> None:
        self._policy, self._head = policy, policy.frozen_head()
        self.cache = Cache(slots, capacity, policy.compute.device, self._masks_cache)

    @torch.inference_mode()
    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        order, features = [], []
        for row in pack([Query(each, [len(each) - 1]) for each in sequences], self._policy.compute.row_tokens):
            order += [branch.index for branch in row.branches]
            features.append(self._policy.features(row, Prefill(self.cache, row, self._policy.compute.layout(row))))
        self.cache.lengths = np.append(self.cache.lengths, [len(each) for each in sequences])
        return self._head(torch.cat(features)[np.argsort(order)])

    @torch.inference_mode()
    def extend(self, tokens: Tokens) -> Tensor:
        ids = self._policy.compute.ids
        features = self._step(ids(tokens), ids(self.cache.lengths))
        self.cache.lengths = self.cache.lengths + 1
        return self._head(features)

    @torch.inference_mode()
    def keep(self, slots: Sequence[int]) -> None:
        self.cache.keep(slots)

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._forward(tokens, positions, int(self.cache.lengths.min()), int(self.cache.lengths.max()))

    def _layout(self, positions: Tensor, shortest: int, longest: int) -> attention.Layout:
        return DecodeStep(self.cache, positions, shortest, longest)

    def _forward(self, tokens: Tensor, positions: Tensor, shortest: int, longest: int) -> Tensor:
        step = self._layout(positions, shortest, longest)
        with self._policy.compute.autocast():
            return attention.hidden_states(self._policy.backbone, tokens[:, None], positions[:, None], step)[:, 0]


class LlamaDecoder(TunedDecoder):
    _masks_cache = False

    @torch.inference_mode()
    def __init__(self, built: ctypes.CDLL, policy: PolicyNetwork, slots: int, capacity: int) -> None:
        super().__init__(policy, slots, capacity)
        self._compiled_step = LlamaStep(built, policy.backbone, self.cache, policy.compute.products.rounds)
        self._twins: list[Twin] = []

    @torch.inference_mode()
    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        self._twins += twins_of(sequences, first_slot=len(self._twins))
        self._compiled_step.pair_up(self._twins)
        return super().admit(sequences)

    @torch.inference_mode()
    def keep(self, slots: Sequence[int]) -> None:
        self._twins = regrouped([self._twins[slot] for slot in slots])
        self._compiled_step.pair_up(self._twins)
        super().keep(slots)

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._compiled_step(tokens, positions)


class BucketedDecoder(TunedDecoder):
    """Rounds each step up to one of a few shapes, and feeds it from fixed buffers, so that it can be a CUDA graph.

    A graph holds the addresses of this decoder's weights and cache, so it is recorded anew for each decoder.
    """

    def __init__(self, policy: PolicyNetwork, slots: int, capacity: int) -> None:
        super().__init__(policy, slots, capacity)
        self._inputs = torch.zeros(2, slots, dtype=torch.long, device=policy.compute.device)
        self._graphs: dict[tuple[int, int], graphs.Step] = {}

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        compute, live = self._policy.compute, len(tokens)
        self._inputs.zero_()  # spare rows idle at the start of slots that no live sequence has
        self._inputs[0, :live], self._inputs[1, :live] = tokens, positions
        rows, span = min(bucket(live, _FEWEST_ROWS), self._inputs.shape[1]), self._span()
        step = partial(self._forward, self._inputs[0, :rows], self._inputs[1, :rows], 0, span - 1)
        if compute.graphs and (rows, span) not in self._graphs:
            self._graphs[rows, span] = graphs.capture(step, compute.device)
        return self._graphs.get((rows, span), step)()[:live]

    def _span(self) -> int:
        return min(bucket(int(self.cache.lengths.max()) + 1, _SHORTEST_SPAN), self.cache.capacity)


class TritonDecoder(BucketedDecoder):
    """Its attention finds each row's length for itself."""

    _masks_cache = False

    def _span(self) -> int:
        return self.cache.capacity

    def _layout(self, positions: Tensor, shortest: int, longest: int) -> attention.Layout:
        from greenroom.models.triton.cached_attention import TritonDecodeStep

        return TritonDecodeStep(self.cache, positions)


def bucket(size: int, least: int) -> int:
    """`size`, rounded up to `least` times one of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    grain = max(least, 2 ** (size.bit_length() - 2))
    return -(-size // grain) * grain


@dataclass(eq=False)
class _Batch:
    tokens: Tensor
    cache: dict[str, Any]  # as the model's keyword argument, whose name differs between families


class StockDecoder:
    """Runs sequences of one length together, with the model's own cache: recurrent layers can't all skip padding."""

    def __init__(self, policy: PolicyNetwork) -> None:
        self._policy = policy
        self._takes_positions = "position_ids" in signature(policy.module.forward).parameters
        self._live: list[tuple[_Batch, int]] = []

    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        by_length = defaultdict(list)
        for index, sequence in enumerate(sequences):
            by_length[len(sequence)].append(index)
        places: dict[int, tuple[_Batch, int]] = {}
        for indices in by_length.values():
            batch = _Batch(self._policy.compute.ids([sequences[index] for index in indices]), {})
            places |= {index: (batch, row) for row, index in enumerate(indices)}
        admitted = [places[index] for index in range(len(sequences))]
        self._live += admitted
        return self._logits(admitted)

    def extend(self, tokens: Tokens) -> Tensor:
        for batch in dict.fromkeys(batch for batch, _ in self._live):
            batch.tokens = torch.cat([batch.tokens, batch.tokens[:, -1:]], dim=1)  # rows that have ended just idle
        for (batch, row), token in zip(self._live, tokens, strict=True):
            batch.tokens[row, -1] = token
        return self._logits(self._live)

    def keep(self, slots: Sequence[int]) -> None:
        self._live = [self._live[slot] for slot in slots]

    def _logits(self, places: list[tuple[_Batch, int]]) -> Tensor:
        logits = {batch: self._forward(batch) for batch in dict.fromkeys(batch for batch, _ in places)}
        return torch.stack([logits[batch][row] for batch, row in places])

    @torch.no_grad()
    def _forward(self, batch: _Batch) -> Tensor:
        policy, (rows, length) = self._policy, batch.tokens.shape
        # Where RoPE changes, every cached key goes out of date.
        cache = batch.cache if policy.trusts_cache and length - 1 != policy.rope_switch else {}
        inputs = {"input_ids": batch.tokens[:, -1:] if cache else batch.tokens, **cache}
        if cache and self._takes_positions:  # some hybrids would start again from 0
            inputs["position_ids"] = batch.tokens.new_full((rows, 1), length - 1)
        with policy.compute.autocast():
            output = policy.module(**inputs, use_cache=policy.trusts_cache, logits_to_keep=1)
        batch.cache = dict([(name, each) for name, each in output.items() if isinstance(each, StockCache)][:1])
        return output.logits[:, -1].float()
