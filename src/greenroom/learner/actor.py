"""The actor, and the frozen reference that its KL term is measured from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from greenroom.algo.advantages import PerAction
from greenroom.algo.clock import Clock
from greenroom.algo.losses import importance_weight, kl_estimate, policy_loss
from greenroom.config.training import ActorConfig, RolloutConfig
from greenroom.learner.learner import Learner, Lesson
from greenroom.learner.placement import Stage
from greenroom.learner.role import Role
from greenroom.models.networks import PolicyNetwork
from greenroom.models.packing import Query, Row
from greenroom.types import Episode, Metrics, Segment

_FIGURES = ("loss", "clip_fraction", "entropy", "logprob_gap")


class _PolicyRole(Role[PolicyNetwork]):
    _temperature: float

    def logprobs(self, segments: Sequence[Segment]) -> PerAction:
        queries = [_query(each.episode, each.start, len(each.episode.actions)) for each in segments]
        return dict(zip(segments, self._logprobs(queries), strict=True))

    def _logprobs(self, queries: Sequence[Query]) -> list[list[float]]:
        def of_row(row: Row) -> Tensor:
            features, tokens = self.network.features(row), _next_tokens(self.network, row, queries)
            pieces = zip(features.split(self.network.head_rows), tokens.split(self.network.head_rows), strict=True)
            return torch.cat([self.network.logprobs(*piece, self._temperature)[0] for piece in pieces])

        return self._read(queries, of_row)


class Reference(_PolicyRole):
    def __init__(self, network: PolicyNetwork, stage: Stage, rollout: RolloutConfig) -> None:
        super().__init__("reference", network, stage)
        self._temperature = rollout.temperature


@dataclass(frozen=True)
class _Example:
    """One episode's part in the actor's loss."""

    query: Query
    # A row per action: in the clipped loss?, in the LM loss?, advantage; sampler's, old and reference log-probs.
    columns: np.ndarray


class Actor(Learner[PolicyNetwork], _PolicyRole):
    def __init__(
        self, network: PolicyNetwork, stage: Stage, clock: Clock, config: ActorConfig, rollout: RolloutConfig
    ) -> None:
        super().__init__(network, stage, clock, config)
        self._config, self._temperature = config, rollout.temperature
        self._kl_coef = config.kl_coef if config.kl_mode == "loss" else 0.0
        # Where the sampler isn't this very policy, the old log-probs are the learner's own. A step's only update
        # has them at hand; several need a pass beforehand.
        off_policy, one_update = rollout.engine != "embedded" or rollout.lag > 0, clock.epochs * clock.minibatches == 1
        self._old_at_hand, self._old_in_advance = off_policy and one_update, off_policy and not one_update

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.network.weights()

    def score(self, sequences: Sequence[tuple[list[int], int]]) -> list[list[float]]:
        return self._logprobs([Query(tokens, range(start - 1, len(tokens) - 1)) for tokens, start in sequences])

    def lesson(self, advantages: PerAction, reference: PerAction) -> Lesson:
        """A segment trains on as many of its first actions as it has advantages."""
        trained = [segment for segment, each in advantages.items() if each]
        old = self.logprobs(trained) if self._old_in_advance else {}
        examples = {each: self._example(each, advantages[each], old.get(each), reference.get(each)) for each in trained}
        return Lesson(trained, partial(self._backward, examples))

    def report(self, updates: Sequence[Metrics | None]) -> Metrics:
        metrics = super().report(updates)
        if first := next(filter(None, updates), None):  # after it, the learner is meant to differ from the sampler
            metrics["actor/logprob_gap"] = first["logprob_gap"]
        return metrics

    def _example(
        self, segment: Segment, advantages: list[float], old: list[float] | None, reference: list[float] | None
    ) -> _Example:
        episode, end = segment.episode, segment.start + len(advantages)
        imitated = self._config.positive_lm_coef > 0 and episode.finished and episode.reward > 0
        sampled = episode.logprobs[segment.start :]
        logprobs = [each[: len(advantages)] for each in (sampled, old or sampled, reference or sampled)]
        columns = np.zeros((end, 6), dtype=np.float32)
        columns[segment.start :, 0], columns[:, 1] = 1, imitated
        columns[segment.start :, 2:] = np.transpose([advantages, *logprobs])
        first = 0 if imitated else segment.start
        return _Example(_query(episode, first, end), columns[first:])

    def _backward(self, examples: dict[Segment, _Example], minibatch: list[Segment], scale: float) -> Metrics:
        chosen = [examples[segment] for segment in minibatch]
        queries = [example.query for example in chosen]
        trained, imitated = np.concatenate([example.columns[:, :2] for example in chosen]).sum(0, dtype=np.float64)
        shares = np.array([1 / trained, self._config.positive_lm_coef / max(imitated, 1), 1, 1, 1, 1], dtype=np.float32)
        totals = torch.zeros(len(_FIGURES), device=self.network.compute.device)
        for row in self._rows(queries):
            features = self.network.features(row)
            tokens = _next_tokens(self.network, row, queries)
            columns = np.concatenate([chosen[branch.index].columns for branch in row.branches]) * shares
            # Each chunk of logits goes forward and backward before the next exists; the body goes backward once.
            chunk = self.network.head_rows
            leaves = [piece.requires_grad_() for piece in features.detach().split(chunk)]
            for piece in zip(leaves, tokens.split(chunk), totals.new_tensor(columns).split(chunk), strict=True):
                figures = self._figures(*piece)
                (figures[0] * scale).backward()
                totals += figures.detach()
            features.backward(torch.cat([leaf.grad for leaf in leaves if leaf.grad is not None]))
        return dict(zip(_FIGURES, totals.tolist(), strict=True))

    def _figures(self, features: Tensor, tokens: Tensor, columns: Tensor) -> Tensor:
        """These actions' share of the minibatch's loss, and of the rest of `_FIGURES`."""
        share, lm_share, advantages, sampled, old, reference = columns.T
        logprobs, entropy = self.network.logprobs(features, tokens, self._temperature)
        old = logprobs.detach() if self._old_at_hand else old
        loss, clipped = policy_loss(logprobs, old, advantages, self._config)
        if self._kl_coef:
            loss = loss + self._kl_coef * kl_estimate(logprobs, reference)
        if self._config.entropy_coef:
            loss = loss - self._config.entropy_coef * entropy
        loss = loss * importance_weight(old, sampled)
        gap = (logprobs.detach() - sampled).abs()
        return torch.stack(
            [share @ loss - lm_share @ logprobs, share @ clipped.float(), share @ entropy.detach(), share @ gap]
        )


def _query(episode: Episode, first: int, end: int) -> Query:
    return Query(episode.tokens, [place - 1 for place in episode.actions[first:end]])


def _next_tokens(network: PolicyNetwork, row: Row, queries: Sequence[Query]) -> Tensor:
    asked = (queries[branch.index] for branch in row.branches)
    return network.compute.ids([query.tokens[place + 1] for query in asked for place in query.places])
