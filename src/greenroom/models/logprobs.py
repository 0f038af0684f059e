"""Log-probs and entropy, fused with the vocabulary projection.

The vocabulary goes by in blocks that fit the processor's cache. Only the logits are kept for the backward pass, and
the projection's gradient is added straight to its `.grad`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from greenroom.models.kernels import Products, gradient_of
from greenroom.models.rowwise import Rowwise

CPU_BLOCK, _GPU_BLOCK = 1536, 32768


@dataclass(frozen=True)
class Projection:
    """From features to logits, as a model family does it."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None
    dtype: torch.dtype
    products: Products
    rowwise: Rowwise
    centred: bool = False

    def blocks(self, width: int) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Parts of the weight and the bias, in the compute type. They give the logits up to a constant per row."""
        weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach().to(self.dtype)
        centre = weight.mean(0) if self.centred and self.softcap is None else None
        for start in range(0, len(weight), width):
            words = slice(start, min(start + width, len(weight)))
            part = weight[words] if centre is None else (weight[words] - centre)
            yield words, part.to(self.dtype), None if bias is None else bias[words]

    def finish(self, projected: Tensor) -> Tensor:
        logits = projected.float() if self.scale == 1 else projected.float() * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def from_logits(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's log-prob of its token, and its entropy."""
    logprobs = tempered(logits.float(), temperature).log_softmax(-1)
    finite = logprobs.clamp(min=torch.finfo(torch.float32).min)  # an impossible token would give 0 * -inf
    return logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * finite).sum(-1)


def from_features(features: Tensor, tokens: Tensor, temperature: float, head: Projection) -> tuple[Tensor, Tensor]:
    """`from_logits`, given what the logits are made from."""
    return _Fused.apply(features, tokens, temperature, head)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, tokens: Tensor, temperature: float, head: Projection) -> Any:
        ctx.set_materialize_grads(False)
        inputs, width = features.to(head.dtype), CPU_BLOCK if features.is_cpu else _GPU_BLOCK
        homes, places = _places(tokens, width, len(head.weight))
        kept, summaries, picked = [], [], []
        for (words, weight, bias), place in zip(head.blocks(width), places, strict=True):
            logits = tempered(head.finish(head.products.logits(inputs, weight, bias)), temperature)
            picked.append(logits.gather(1, place))
            summaries.append(head.rowwise.summarize(logits))
            if ctx.needs_input_grad[0]:
                kept.append((words, weight, logits, place))
        tops, masses, moments = torch.stack(summaries, dim=1)
        peak = tops.amax(0)  # taken off first, since large logits have few digits left for what follows
        spread = (masses * (tops - peak).exp()).sum(0).log()
        offsets = tops - peak - spread  # from each block's kept logits to log-probs
        entropy = -(offsets.exp() * (moments + offsets * masses)).sum(0)
        ctx.fixed = inputs, homes, temperature, head, tops, offsets, entropy.clone(), kept
        return (torch.stack(picked) * homes).sum(0)[:, 0] - peak - spread, entropy

    @staticmethod
    def backward(ctx: Any, for_chosen: Tensor, for_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, homes, temperature, head, tops, offsets, entropy, kept = ctx.fixed
        del ctx.fixed
        for_inputs, slope = torch.zeros_like(inputs, dtype=torch.float32), head.scale / temperature
        slopes = None if for_entropy is None else for_entropy * -slope
        levels = for_chosen * -slope + (0 if slopes is None else slopes * entropy)
        pulls = (for_chosen * slope)[:, None] * homes
        for (words, weight, logits, place), top, offset, pull in zip(kept, tops, offsets, pulls, strict=True):
            gradient = head.rowwise.weigh_probs(logits, offset, levels, slopes)
            gradient.scatter_add_(1, place, pull)
            if head.softcap is not None:
                gradient *= 1 - ((logits + top[:, None]) * (temperature / head.softcap)).square_()
            if head.bias is not None and head.bias.requires_grad:
                gradient_of(head.bias)[words] += gradient.sum(0)
            gradient = gradient.to(head.dtype)
            head.products.summed(for_inputs, gradient, weight)
            if head.weight.requires_grad:
                head.products.summed(gradient_of(head.weight)[words], gradient.T, inputs)
        return for_inputs, None, None, None


def _places(tokens: Tensor, width: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    """For each block, a column that says which tokens are in it, and one that says where."""
    places = tokens[:, None] - torch.arange(0, vocabulary, width, device=tokens.device)[:, None, None]
    homes = (places >= 0) & (places < width)
    return homes, places * homes
