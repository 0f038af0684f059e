"""The responses that the page's script draws, cut down to a page's size."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from greenroom.report.reading import Run
from greenroom.runs.details import evenly
from greenroom.runs.display import clipped, prompt_text
from greenroom.runs.logs import Record
from greenroom.text import printable

PAGE_TOKENS = 36_000  # at about 35 bytes each
_MOMENTS, _EPISODES = 12, 3
_CHARACTERS = 600  # of a prompt, an observation, or a response that has no tokens
_NUMBERS = ("values", "advantages", "logprobs", "steps")


def responses(run: Run, tokens: int) -> dict[str, Any]:
    """A few steps' responses with `tokens` tokens at most, and the ranges that their colours span."""
    steps = evenly(run.details, _MOMENTS)
    limit = tokens // (_MOMENTS * _EPISODES)
    episodes = [episode for step in steps for episode in step["episodes"]]
    values, advantages = (
        [number for episode in episodes for number in episode.get(name, []) if number is not None]
        for name in ("values", "advantages")
    )
    # Values share a range with outcomes, so that a critic with no opinion shows as one flat colour.
    outcomes = [number for pair in forecasts(run.details) for number in pair]
    reach = float(np.quantile(np.abs(advantages), 0.95)) if advantages else None
    return {
        # A fresh critic has no opinion yet, so the page opens at the end of its warm-up.
        "early": next((place for place, step in enumerate(steps[:-1]) if step["step"] > run.warmup_end), 0),
        "moments": [
            {"step": step["step"], "episodes": [_episode(each, limit) for each in step["episodes"][:_EPISODES]]}
            for step in steps
        ],
        "ranges": {
            "value": np.quantile(values + outcomes, [0.02, 0.98]).tolist() if values else None,
            "advantage": None if reach is None else [-reach, reach],
        },
    }


def forecasts(steps: list[Record]) -> list[list[float]]:
    return [pair for step in steps for pair in step.get("forecasts", []) if None not in pair]


def _episode(episode: Record, limit: int) -> Record:
    return {
        "prompt": _shown(prompt_text(episode.get("prompt", ""))),
        "reward": episode.get("reward"),
        "end": episode.get("end"),
        "pieces": list(_pieces(episode, limit)),
    }


def _pieces(episode: Record, limit: int) -> Iterator[list[Any] | dict[str, Any]]:
    """A token is [text, value, advantage, log-prob, step]. All else is {kind: text}."""
    texts = episode["texts"]
    if "observations" not in episode:
        yield {"plain": _shown("".join(texts))}
        return
    left_out = range(limit // 2, len(texts) - limit // 2)
    for place in range(len(texts) + 1):
        if place in left_out:
            if place == left_out.start:
                yield {"gap": f"{len(left_out):,} tokens left out"}
            continue
        if observation := episode["observations"].get(str(place)):
            yield {"observation": _shown(observation)}
        if place < len(texts):
            numbers = (episode[name][place] if place < len(episode[name]) else None for name in _NUMBERS)
            yield [printable(texts[place]), *numbers]


def _shown(text: str) -> str:
    return printable(clipped(text, _CHARACTERS))
