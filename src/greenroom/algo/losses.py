"""Losses, per action. The learner takes their mean over a whole minibatch."""

import torch
from torch import Tensor

from greenroom.config.training import ActorConfig, CriticConfig

# Far beyond any clip, and keeps `exp` finite: a clipped infinity would still send NaN backward.
_MAX_LOG_RATIO = 30.0
_MAX_IMPORTANCE = 2.0


def policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, config: ActorConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, and where a clip took hold."""
    ratio = (logprobs - old).clamp(max=_MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    loss = torch.maximum(unclipped, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -config.dual_clip * advantages), loss)
    return loss, loss != unclipped


def importance_weight(old: Tensor, sampled: Tensor) -> Tensor:
    """Corrects for actions that came from a policy other than the old one. It is 1 where they are the same."""
    return (old - sampled).exp().clamp(max=_MAX_IMPORTANCE)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of the policy's divergence from the reference: unbiased, and never negative."""
    log_ratio = (reference - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def value_loss(values: Tensor, old: Tensor, targets: Tensor, config: CriticConfig) -> Tensor:
    clipped = values.clamp(old - config.clip_low, old + config.clip_high)
    return torch.maximum((values - targets) ** 2, (clipped - targets) ** 2) / 2
