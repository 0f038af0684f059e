"""Next-token logits for a changing set of sequences, on the tuned path and on the stock one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache as StockCache

from greenroom.models import attention, kernels
from greenroom.models.cache import Cache, DecodeStep, Prefill
from greenroom.models.frozen import frozen_forwards
from greenroom.models.networks import PolicyNetwork
from greenroom.models.packing import Query, pack


class Decoder(Protocol):
    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Put these after the live sequences, and return their logits."""

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """Give each live sequence one more token, and return the logits after it."""

    def keep(self, slots: Sequence[int]) -> None:
        """Go on with only these sequences, in this order."""


@contextmanager
def decoding(policy: PolicyNetwork, slots: int, capacity: int) -> Iterator[Decoder]:
    """A decoder for `slots` sequences of up to `capacity` tokens. The weights must not change meanwhile."""
    if not policy.tuned:
        yield StockDecoder(policy)
        return
    with kernels.replaced_forwards(frozen_forwards(policy.backbone, policy.compute)):
        yield TunedDecoder(policy, slots, capacity)


class TunedDecoder:
    def __init__(self, policy: PolicyNetwork, slots: int, capacity: int) -> None:
        self._policy, self._head = policy, policy.frozen_head()
        self.cache = Cache(slots, capacity, policy.compute.device)

    @torch.inference_mode()
    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        order, features = [], []
        for row in pack([Query(each, [len(each) - 1]) for each in sequences], self._policy.compute.row_tokens):
            order += [branch.index for branch in row.branches]
            features.append(self._policy.features(row, Prefill(self.cache, row, len(self.cache.lengths))))
        self.cache.lengths = np.append(self.cache.lengths, [len(each) for each in sequences])
        return self._head(torch.cat(features)[np.argsort(order)])

    @torch.inference_mode()
    def extend(self, tokens: Sequence[int]) -> Tensor:
        compute, step = self._policy.compute, DecodeStep(self.cache)
        with compute.autocast():
            hidden = attention.hidden_states(
                self._policy.backbone, compute.ids(tokens)[:, None], step.positions[:, None], step
            )
        self.cache.lengths += 1
        return self._head(hidden[:, 0])

    @torch.inference_mode()
    def keep(self, slots: Sequence[int]) -> None:
        self.cache.keep(slots)


@dataclass(eq=False)
class _Batch:
    tokens: Tensor
    cache: dict[str, Any]  # as the model's keyword argument, whose name differs between families


class StockDecoder:
    """Runs sequences of one length together, with the model's own cache: recurrent layers can't all skip padding."""

    def __init__(self, policy: PolicyNetwork) -> None:
        self._policy = policy
        self._live: list[tuple[_Batch, int]] = []

    def admit(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        by_length = defaultdict(list)
        for index, sequence in enumerate(sequences):
            by_length[len(sequence)].append(index)
        places = {}
        for indices in by_length.values():
            batch = _Batch(self._policy.compute.ids([sequences[index] for index in indices]), {})
            places |= {index: (batch, row) for row, index in enumerate(indices)}
        admitted = [places[index] for index in range(len(sequences))]
        self._live += admitted
        return self._logits(admitted)

    def extend(self, tokens: Sequence[int]) -> Tensor:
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
        unread = batch.tokens[:, -1:] if batch.cache else batch.tokens
        with self._policy.compute.autocast():
            output = self._policy.module(input_ids=unread, use_cache=True, logits_to_keep=1, **batch.cache)
        batch.cache = dict([(name, each) for name, each in output.items() if isinstance(each, StockCache)][:1])
        return output.logits[:, -1].float()
