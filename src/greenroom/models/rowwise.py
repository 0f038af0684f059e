"""The work between products, in a Llama layer and a policy's head. Tensors are contiguous, a row to a token.

On CUDA, `rotate` and `gate` also take slices of one wider product.
"""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import silu

from greenroom.models.compiled.blocks import block

RUNS = 32  # of tokens, that the compiled kernel sums apart


class Rowwise:
    def add(self, update: Tensor, hidden: Tensor) -> Tensor:
        return update + hidden

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    def normalize(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return (inputs * _inverse_rms(inputs, epsilon)).mul_(weight)

    def normalize_back(self, gradient: Tensor, inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        scale = _inverse_rms(inputs, epsilon)
        unit = inputs * scale
        along = gradient * unit
        for_inputs = (gradient * weight).addcmul_(unit, (along @ weight)[:, None], value=-1 / len(weight))
        return for_inputs.mul_(scale), along.sum(0)

    def rotate(self, inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
        """RoPE on each head of a row. A `direction` of -1 turns back."""
        half = cosines.shape[1] // 2
        pairs, sines = inputs.view(len(inputs), -1, 2, half), sines[:, None, :half]
        turned = pairs * cosines[:, None, None, :half]
        turned[:, :, 0].addcmul_(pairs[:, :, 1], sines, value=-direction)
        turned[:, :, 1].addcmul_(pairs[:, :, 0], sines, value=direction)
        return turned.view_as(inputs)

    def gate(self, gates: Tensor, ups: Tensor) -> Tensor:
        return silu(gates).mul_(ups)

    def gate_back(self, gradient: Tensor, gates: Tensor, ups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The two gradients, and what `gate` gave. `gradient` is used up."""
        opened = silu(gates)
        for_ups = opened * gradient
        return torch.ops.aten.silu_backward(gradient.mul_(ups), gates), for_ups, opened.mul_(ups)

    def summarize(self, logits: Tensor) -> Tensor:
        """Takes each row's largest off it. Returns those, the sums of the odds, and those of odds times logits."""
        top = logits.amax(-1, keepdim=True)
        odds = logits.sub_(top).exp()
        return torch.stack([top[:, 0], odds.sum(-1), odds.mul_(logits).sum(-1)])

    def weigh_probs(self, logits: Tensor, offsets: Tensor, levels: Tensor, slopes: Tensor | None) -> Tensor:
        """Each probability times a line in its log. A row has its own line, and its own offset to log-probs."""
        logprobs = logits + offsets[:, None]
        line = levels[:, None] if slopes is None else torch.addcmul(levels[:, None], slopes[:, None], logprobs)
        return logprobs.exp_().mul_(line)


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    return (torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square() / inputs.shape[1] + epsilon).rsqrt()


class CompiledRowwise(Rowwise):
    """The same, each in one pass over memory."""

    def __init__(self, built: ctypes.CDLL) -> None:
        self._built = built

    def add(self, update: Tensor, hidden: Tensor) -> Tensor:
        return torch.add(update, hidden, out=block(*update.shape))

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else block(*tensor.shape, dtype=dtype).copy_(tensor)

    def normalize(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        self._built.normalize(normed := block(*inputs.shape), inputs, weight, epsilon)
        return normed

    def normalize_back(self, gradient: Tensor, inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        for_inputs, for_weight = block(*inputs.shape), weight.new_zeros(RUNS, len(weight))
        self._built.normalize_back(for_inputs, for_weight, gradient, inputs, weight, epsilon)
        return for_inputs, for_weight.sum(0)

    def rotate(self, inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
        self._built.rotate(turned := block(*inputs.shape), inputs, cosines, sines, direction)
        return turned

    def gate(self, gates: Tensor, ups: Tensor) -> Tensor:
        self._built.gate(gated := block(*gates.shape), gates, ups)
        return gated

    def gate_back(self, gradient: Tensor, gates: Tensor, ups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for_ups, gated = block(*ups.shape), block(*ups.shape)
        self._built.gate_back(gradient, for_ups, gated, gates, ups)
        return gradient, for_ups, gated

    def summarize(self, logits: Tensor) -> Tensor:
        self._built.summarize(summary := logits.new_empty(3, len(logits)), logits)
        return summary

    def weigh_probs(self, logits: Tensor, offsets: Tensor, levels: Tensor, slopes: Tensor | None) -> Tensor:
        self._built.weigh_probs(weighed := block(*logits.shape), logits, offsets, levels, slopes)
        return weighed
