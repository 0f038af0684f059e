"""Log-probs and entropy from logits, in as few passes over the vocabulary as they can be had."""

from typing import Any

import torch
from torch import Tensor


class _LogprobsAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        logprobs = logits.log_softmax(-1)
        probs = logits.softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        entropy = -logprobs.mul_(probs).nansum(-1)  # an impossible token gives 0 * -inf
        ctx.save_for_backward(probs, tokens, entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, for_chosen: Tensor, for_entropy: Tensor | None) -> tuple[Tensor, None]:
        probs, tokens, entropy = ctx.saved_tensors
        if for_entropy is None:
            gradient = probs.mul_(-for_chosen[:, None])
        else:
            gradient = torch.xlogy(probs, probs).mul_(-for_entropy[:, None])
            gradient.addcmul_(probs, -(for_chosen + for_entropy * entropy)[:, None])
        return gradient.scatter_add_(1, tokens[:, None], for_chosen[:, None]), None


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def logprobs_and_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-prob of its token, and its entropy. Keeps one vocabulary-sized tensor, and reuses it backward."""
    return _LogprobsAndEntropy.apply(logits, tokens)
