"""Scores the episodes that have ended, with every reward."""

import logging
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from greenroom.config.rewards import ScoringConfig
from greenroom.errors import RunError
from greenroom.rewards.foreign.calling import Failure
from greenroom.rewards.functions import Answer, Functions
from greenroom.rewards.setup import FunctionReward, ModelReward, Rewards
from greenroom.rewards.verdicts import LARGEST, Call, Verdict
from greenroom.text import printable
from greenroom.types import Episode, Score

log = logging.getLogger(__name__)

# "Recent" is at least this many steps and this many episodes, so that one bad batch doesn't end a run.
_RECENT_STEPS, _RECENT_EPISODES = 3, 64


class Scorer:
    def __init__(self, rewards: Rewards, config: ScoringConfig, tokenizer: Any, device: str, seed: int) -> None:
        self._parts = rewards.parts
        self._tokenizer = tokenizer
        self._seed = seed
        parts = list(enumerate(rewards.parts))
        self._models = {place: _load(part, device) for place, part in parts if isinstance(part, ModelReward)}
        functions = {place: part for place, part in parts if isinstance(part, FunctionReward)}
        self._signatures = {place: part.signature for place, part in functions.items()}
        self._functions = Functions(functions, config)
        self._started: weakref.WeakKeyDictionary[Episode, dict[int, Callable[[], Answer]]] = weakref.WeakKeyDictionary()
        self._shown: set[tuple[str, str]] = set()
        self._recent: deque[tuple[int, int]] = deque()  # per step: episodes, and failures

    def submit(self, episode: Episode) -> None:
        """Start the rewards that need only this episode."""
        self._started[episode] = {
            place: self._functions.start(self._call(place, [episode]))
            for place, signature in self._signatures.items()
            if not signature.style.batched and self._functions.is_away(place)
        }

    def collect(self, episodes: list[Episode], training: bool = True) -> list[Score]:
        """The episodes' scores, in order. Raises RunError when most of the recent training episodes have failed."""
        if not episodes:
            return []
        for episode in episodes:
            if episode not in self._started:
                self.submit(episode)
        started = [self._started.pop(episode) for episode in episodes]
        columns = [self._verdicts(place, episodes, started) for place in range(len(self._parts))]
        outcomes = [self._combine(episode, verdicts) for episode, *verdicts in zip(episodes, *columns, strict=True)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
        if training:
            self._keep_count(len(episodes), failures)
        for name, failure in failures:
            if (name, failure.kind) not in self._shown:
                self._shown.add((name, failure.kind))
                log.warning(
                    "An episode failed, and is left out; more like it are only counted. %s", _told(name, failure)
                )
        return [outcome if isinstance(outcome, Score) else Score(None) for outcome in outcomes]

    def close(self) -> None:
        self._functions.close()

    def _call(self, place: int, episodes: list[Episode]) -> Call:
        signature = self._signatures[place]
        size = len(episodes) if signature.style.batched else None
        return Call(place, (self._seed, episodes[0].id, place), *signature.arguments(episodes, self._tokenizer), size)

    def _run(self, place: int, groups: list[list[Episode]]) -> list[Answer]:
        return self._functions.run(place, [self._call(place, group) for group in groups])

    def _verdicts(
        self, place: int, episodes: list[Episode], started: list[dict[int, Callable[[], Answer]]]
    ) -> list[Verdict | Failure]:
        if place in self._models:
            return self._models[place](episodes)
        if self._signatures[place].style.batched:
            return self._batch(place, episodes)
        if place in started[0]:
            return [_only(waiting[place]()) for waiting in started]
        return [_only(answer) for answer in self._run(place, [[episode] for episode in episodes])]

    def _batch(self, place: int, episodes: list[Episode]) -> list[Verdict | Failure]:
        (answer,) = self._run(place, [episodes])
        if not isinstance(answer, Failure):
            return answer
        if len(episodes) == 1 or answer.kind in ("late", "count", "start"):
            return [answer] * len(episodes)
        # One odd response shouldn't fail the others. Find it, then score the rest together, as they may be compared.
        alone = dict(zip(episodes, self._run(place, [[episode] for episode in episodes]), strict=True))
        rest = [episode for episode in episodes if not isinstance(alone[episode], Failure)]
        again = self._run(place, [rest])[0] if rest else []
        scored = dict(zip(rest, [again] * len(rest) if isinstance(again, Failure) else again, strict=True))
        return [scored.get(episode) or _only(alone[episode]) for episode in episodes]

    def _combine(self, episode: Episode, verdicts: list[Verdict | Failure]) -> Score | tuple[str, Failure]:
        """The weighted sum, or the name of the reward that is to blame and how it failed."""
        rewards = [0.0] * len(episode.actions)
        figures = {}
        applied = False
        for part, verdict in zip(self._parts, verdicts, strict=True):
            if isinstance(verdict, Failure):
                return part.name, verdict
            figures |= {f"reward/{part.name}/{name}": value for name, value in verdict.extras.items()}
            if verdict.value is None:
                continue
            if isinstance(verdict.value, list) and len(verdict.value) != len(rewards):
                count = f"returned {len(verdict.value)} numbers for {len(rewards)} tokens"
                return part.name, Failure("tokens", f"{count}: give one number, or one for each of `response_ids`")
            values = verdict.value if isinstance(verdict.value, list) else [verdict.value]
            for place, value in enumerate(values, -len(values)):
                rewards[place] += part.weight * value
                if not abs(rewards[place]) <= LARGEST:
                    return part.name, Failure("large", f"takes the weighted sum beyond {LARGEST:g}")
            figures[f"reward/{part.name}"] = math.fsum(values)
            applied = applied or part.weight != 0 or not any(other.weight for other in self._parts)
        if not applied:
            name = next(part.name for part in self._parts if f"reward/{part.name}" not in figures)
            return name, Failure("none", "returned None, and no other reward gave a number")
        return Score(rewards, figures)

    def _keep_count(self, episodes: int, failures: list[tuple[str, Failure]]) -> None:
        recent = self._recent
        recent.append((episodes, len(failures)))
        while len(recent) > _RECENT_STEPS and sum(count for count, _ in recent) - recent[0][0] >= _RECENT_EPISODES:
            recent.popleft()
        total, failed = map(sum, zip(*recent, strict=True))
        if failures and failed > total / 2 + math.sqrt(total):  # more than half, by more than bad luck explains
            causes = [(name, failure.kind) for name, failure in failures]
            commonest = failures[causes.index(max(dict.fromkeys(causes), key=causes.count))]
            raise RunError(f"{failed} of the last {total} episodes could not be scored. {_told(*commonest)}")


def _load(part: ModelReward, device: str) -> Callable[[list[Episode]], list[Verdict | Failure]]:
    from greenroom.rewards.model import RewardModel

    return RewardModel(part.facts, device)


def _only(answer: Answer) -> Verdict | Failure:
    return answer if isinstance(answer, Failure) else answer[0]


def _told(name: str, failure: Failure) -> str:
    return printable(f"The reward `{name}` {failure}" + (" (scoring.timeout)" if failure.kind == "late" else ""))
