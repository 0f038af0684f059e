"""Plays episodes forward by a window, and has those that end scored. Training and evaluation both use it."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from greenroom.rewards.scorer import Scorer
from greenroom.rollout.engine import Engine, Request
from greenroom.types import Episode, Metrics, Status


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float
    window: int | None
    training: bool


@dataclass(frozen=True)
class Played:
    decode_steps: int
    figures: list[Metrics]  # what the rewards reported, for each episode that ended


@dataclass(frozen=True)
class Player:
    engine: Engine
    scorer: Scorer
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    context: int | None

    def play(self, episodes: Sequence[Episode], step: int, sampling: Sampling) -> Played:
        requests = {self._request(episode, sampling.window): episode for episode in episodes}
        decode_steps = self.engine.generate(
            list(requests),
            sampling.temperature,
            sampling.seed,
            on_done=lambda request: self._record(requests[request], request, step),
        )
        ended = [episode for episode in episodes if episode.finished]
        scores = self.scorer.collect(ended, training=sampling.training)
        for episode, score in zip(ended, scores, strict=True):
            if score.rewards is None:
                episode.status = Status.FAILED
            else:
                episode.rewards = [earlier + late for earlier, late in zip(episode.rewards, score.rewards, strict=True)]
        return Played(decode_steps, [score.figures for score in scores])

    def close(self) -> None:
        self.scorer.close()

    def _room(self, episode: Episode) -> int:
        """How many more actions the episode may take, in this window and all later ones."""
        room = self.max_new_tokens - len(episode.actions)
        return room if self.context is None else min(room, self.context - len(episode.tokens))

    def _request(self, episode: Episode, window: int | None) -> Request:
        room = self._room(episode)
        return Request(episode.id, list(episode.tokens), len(episode.task.ids), min(room, window or room))

    def _record(self, episode: Episode, request: Request, step: int) -> None:
        episode.act(request.tokens[len(episode.tokens) :], request.logprobs, step)
        if request.stopped or self._room(episode) == 0:
            episode.status = Status.STOPPED if request.stopped else Status.CAPPED
            episode.response = self.tokenizer.decode(
                episode.action_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            self.scorer.submit(episode)
