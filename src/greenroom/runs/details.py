"""`details.jsonl`: a line a step with what the report shows, complete without the model or its tokenizer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from greenroom.runs.logs import Record, episode_record
from greenroom.types import Episode

Item = TypeVar("Item")

_DETAILED_EPISODES, _FORECAST_EPISODES = 3, 32
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def step_details(ended: Sequence[Episode], step: int, tokenizer: Any, gamma: float) -> Record:
    """The best, the median and the worst response token by token, and a sample of the critic's forecasts."""
    finished = [episode for episode in ended if episode.finished]
    ranked = sorted(finished, key=lambda episode: (-episode.reward, episode.id))
    appraised = [episode for episode in finished if len(episode.values) == len(episode.actions)]
    return {
        "step": step,
        "episodes": [_detailed(episode, step, tokenizer) for episode in evenly(ranked, _DETAILED_EPISODES)],
        "forecasts": [pair for episode in evenly(appraised, _FORECAST_EPISODES) for pair in _forecasts(episode, gamma)],
    }


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of the items, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]


def rounded(numbers: Iterable[float]) -> list[float | None]:
    return [float(f"{number:.4g}") if math.isfinite(number) else None for number in numbers]


def token_texts(tokens: Sequence[int], start: int, tokenizer: Any) -> Iterator[str]:
    """What each token from `start` on adds to the text. A character of several tokens goes to the last of them."""

    def text(first: int, end: int) -> str:
        return tokenizer.decode(tokens[first:end], clean_up_tokenization_spaces=False)

    # Some tokenizers drop a space at the start of a text, so each token is decoded after the piece before it.
    anchor, done = max(start - 1, 0), start
    if text(anchor, done).endswith("\ufffd"):
        anchor = done
    for end in range(start + 1, len(tokens) + 1):
        whole = text(anchor, end)
        if whole.endswith("\ufffd") and end - done < _LONGEST_CHARACTER and end < len(tokens):
            yield ""
        else:
            yield whole[len(text(anchor, done)) :]
            anchor, done = done, end


def _detailed(episode: Episode, step: int, tokenizer: Any) -> Record:
    start, actions = len(episode.task.ids), set(episode.actions)
    texts: list[str] = []
    observations: dict[int, str] = {}  # by the number of actions before each
    for place, text in enumerate(token_texts(episode.tokens, start, tokenizer), start):
        if place in actions:
            texts.append(text)
        else:
            observations[len(texts)] = observations.get(len(texts), "") + text
    record = episode_record(episode, step, tokens=False)
    return {
        **{name: record[name] for name in ("id", "prompt", "reward", "end")},
        "texts": texts,
        "observations": observations,
        "steps": episode.steps,
        **{name: rounded(getattr(episode, name)) for name in ("logprobs", "values", "advantages")},
    }


def _forecasts(episode: Episode, gamma: float) -> list[list[float | None]]:
    """The value, and the return that followed, at the first, the middle and the last action."""
    returns = [0.0] * (len(episode.actions) + 1)
    for place in reversed(range(len(episode.actions))):
        returns[place] = episode.rewards[place] + episode.penalties[place] + gamma * returns[place + 1]
    return [rounded((episode.values[place], returns[place])) for place in evenly(range(len(episode.actions)), 3)]
