"""The critic: values for a step's segments, and training on the episodes that finished."""

from collections.abc import Sequence
from functools import partial

import torch

from greenroom.algo.advantages import PerAction, explained_variance, value_targets
from greenroom.algo.clock import Clock
from greenroom.algo.losses import value_loss
from greenroom.config.training import AdvantageConfig, CriticConfig
from greenroom.learner.learner import Learner, Lesson
from greenroom.learner.placement import Stage
from greenroom.learner.role import by_query
from greenroom.models.networks import ValueNetwork
from greenroom.models.packing import Query, Row
from greenroom.types import Metrics, Segment


class Critic(Learner[ValueNetwork]):
    def __init__(
        self, network: ValueNetwork, stage: Stage, clock: Clock, config: CriticConfig, advantage: AdvantageConfig
    ) -> None:
        super().__init__(network, stage, clock, config)
        self._config, self._advantage = config, advantage

    def appraise_and_fit(self, step: int, segments: Sequence[Segment]) -> tuple[PerAction, Metrics]:
        """Train, and return each segment's values as they were before any update (see `extended_gae`)."""
        values, lesson = self.lesson(step, segments)
        metrics = self.fit(step, lesson)
        predicted = [value for segment in lesson.segments for value in values[segment]]
        targets = [target for segment in lesson.segments for target in self._targets(segment, values)]
        if (explained := explained_variance(predicted, targets)) is not None:
            metrics["critic/explained_variance"] = explained
        return {each: values[each][each.start if each.episode.finished else 0 :] for each in segments}, metrics

    def lesson(self, step: int, segments: Sequence[Segment]) -> tuple[PerAction, Lesson]:
        """The values lack the first minibatch's, until its update adds them: that pass needn't be made twice."""
        finished = [segment for segment in segments if segment.episode.finished]
        first = set(self.clock.first_minibatch(step, finished))
        others = [segment for segment in segments if segment not in first]
        values = dict(zip(others, self._read([_query(segment) for segment in others], self._values), strict=True))
        return values, Lesson(finished, partial(self._backward, values))

    def _values(self, row: Row) -> torch.Tensor:
        return self.network.head(self.network.features(row))

    def _targets(self, segment: Segment, values: PerAction) -> list[float]:
        return value_targets(segment.episode, values[segment], self._advantage)

    def _backward(self, values: PerAction, minibatch: list[Segment], scale: float) -> Metrics:
        actions = sum(len(segment.episode.actions) for segment in minibatch)
        total, first_seen = 0.0, dict[int, list[float]]()
        for row in self._rows([_query(segment) for segment in minibatch]):
            new = self._values(row)
            found = by_query(row, new)
            first_seen |= {index: each for index, each in found.items() if minibatch[index] not in values}
            before = {minibatch[index]: values.get(minibatch[index], each) for index, each in found.items()}
            old = new.new_tensor([value for each in before.values() for value in each])
            targets = new.new_tensor([target for segment in before for target in self._targets(segment, before)])
            loss = value_loss(new, old, targets, self._config).sum() / actions
            (loss * scale).backward()
            total += loss.item()
        values |= {minibatch[index]: each for share in self.world.gather(first_seen) for index, each in share.items()}
        return {"loss": total}


def _query(segment: Segment) -> Query:
    """The state before each action: all of a finished episode's, or a paused segment's and the state after it."""
    episode = segment.episode
    places = episode.actions if episode.finished else [*episode.actions[segment.start :], len(episode.tokens)]
    return Query(episode.tokens, [place - 1 for place in places])
