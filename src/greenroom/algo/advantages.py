"""Advantages and the critic's targets. Every list here has one entry per action."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from greenroom.config.training import AdvantageConfig
from greenroom.types import Episode, Segment

PerAction = dict[Segment, list[float]]

_EPSILON = 1e-6


def gae(rewards: Sequence[float], values: Sequence[float], after: float, gamma: float, lam: float) -> list[float]:
    """Generalized advantage estimation. `after` is the value of the state that the last action leads to."""
    advantages, advantage = [], 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * after - value + gamma * lam * advantage
        advantages.append(advantage)
        after = value
    return advantages[::-1]


def extended_gae(segment: Segment, values: Sequence[float], config: AdvantageConfig, window: int | None) -> list[float]:
    """A segment's advantages, from the value before each of its actions and, if it is paused, the one after them."""
    episode, count = segment.episode, len(segment)
    after, length = 0.0, len(episode.actions)
    if not episode.finished:
        after = values[count - 1] if config.cut == "repeat" else values[count]
        length += (window or 0) // 2  # a guess at what is still to come
    lam = config.lam if config.length_alpha is None else max(config.lam, 1 - 1 / (config.length_alpha * length))
    return gae(_net_rewards(episode)[segment.start :], values[:count], after, config.gamma, lam)


def value_targets(episode: Episode, values: Sequence[float], config: AdvantageConfig) -> list[float]:
    """What the critic should have said before each action of a finished episode, in all of its windows."""
    advantages = gae(_net_rewards(episode), values, 0.0, config.gamma, config.critic_lam)
    return [value + advantage for value, advantage in zip(values, advantages, strict=True)]


def group_baseline(segments: Sequence[Segment], estimator: str) -> PerAction:
    """GRPO or RLOO: every action gets its episode's standing among the responses to the same prompt."""
    groups = defaultdict(list)
    for segment in segments:
        groups[segment.episode.group].append(segment)
    advantages: PerAction = {}
    for group in groups.values():
        totals = np.array([sum(_net_rewards(segment.episode)) for segment in group])
        if estimator == "grpo":
            standings = _whiten(totals)
        else:
            standings = (totals - totals.mean()) * len(group) / max(len(group) - 1, 1)
        advantages |= {segment: [each] * len(segment) for segment, each in zip(group, standings.tolist(), strict=True)}
    return {segment: advantages[segment] for segment in segments}


def trained_length(segment: Segment, config: AdvantageConfig) -> int:
    """How many of its first actions the actor trains on."""
    if segment.episode.finished:
        return len(segment)
    return 0 if config.cut == "drop" else max(len(segment) - config.edge_tokens, 0)


def trained_advantages(raw: Mapping[Segment, list[float]], config: AdvantageConfig) -> PerAction:
    """What the actor's loss sees: a paused segment's edge cut off, and the rest whitened together and clamped."""
    kept = {
        segment: each[: trained_length(segment, config)]
        for segment, each in raw.items()
        if segment.episode.finished or config.cut != "drop"
    }
    flat = np.array([advantage for each in kept.values() for advantage in each], dtype=np.float64)
    if config.estimator == "gae":
        if config.whiten:
            flat = _scale(flat) if config.whiten == "scale" else _whiten(flat)
        if config.clamp is not None:
            flat = flat.clip(-config.clamp, config.clamp)
    ends = np.cumsum([len(each) for each in kept.values()])
    return {
        segment: flat[end - len(each) : end].tolist() for (segment, each), end in zip(kept.items(), ends, strict=True)
    }


def explained_variance(values: Sequence[float], targets: Sequence[float]) -> float | None:
    """1 for a perfect critic, 0 for a constant one, and None where the targets leave nothing to explain."""
    spread = np.var(targets) if len(targets) else 0.0
    return float(1 - np.var(np.subtract(targets, values)) / spread) if spread > _EPSILON**2 else None


def _net_rewards(episode: Episode) -> list[float]:
    return [reward + penalty for reward, penalty in zip(episode.rewards, episode.penalties, strict=True)]


def _scale(numbers: np.ndarray) -> np.ndarray:
    """By the root mean square, which keeps every sign, and can't blow up numbers that are all alike."""
    return numbers / (np.sqrt(np.mean(numbers**2)) + _EPSILON) if len(numbers) else numbers


def _whiten(numbers: np.ndarray) -> np.ndarray:
    if len(numbers) < 2 or np.ptp(numbers) == 0:
        return np.zeros_like(numbers)
    return (numbers - numbers.mean()) / (numbers.std() + _EPSILON)
