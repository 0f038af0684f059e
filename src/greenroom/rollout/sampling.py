"""Sampling whose randomness depends only on (seed, episode, position): not on batching, windows or restarts."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from greenroom.models.logprobs import tempered

_BLOCK = 256
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sample(logits: Tensor, temperature: float, seed: int, keys: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, given each row's (episode id, position). Temperature 0 is greedy.

    This is Gumbel-max, which rounding in the logits almost never sways, as it does an inverse CDF. It is run twice,
    for a block of the vocabulary and then within that block: the distribution is the same, for a hundredth of the
    noise.
    """
    probs = tempered(logits, temperature or 1).softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    else:
        rows, vocabulary = probs.shape
        width = min(vocabulary, _BLOCK)
        blocks = (pad(probs, (0, -vocabulary % width)) if vocabulary % width else probs).view(rows, -1, width)
        noise = _exponential_noise(seed, keys, width + blocks.shape[1]).to(probs.device, non_blocking=True)
        block = (blocks.sum(-1) / noise[:, width:]).argmax(-1)
        within = blocks[torch.arange(rows, device=probs.device), block]
        tokens = block * width + (within / noise[:, :width]).argmax(-1)
    return tokens, probs.gather(1, tokens[:, None])[:, 0].log()


def _exponential_noise(seed: int, keys: list[tuple[int, int]], count: int) -> Tensor:
    episodes, positions = np.array(keys, dtype=np.uint64).T
    streams = _mix(_mix(_mix(np.array([seed % 2**64], dtype=np.uint64)) + episodes) + positions)
    bits = _mix(streams[:, None] + _GOLDEN * np.arange(count, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return torch.from_numpy(-np.log(uniform).astype(np.float32))


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64. torch's and numpy's generators can't jump to a different stream for every row at once."""
    state = state + _GOLDEN
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
