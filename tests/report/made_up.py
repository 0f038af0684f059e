"""Run folders of any length, written without training."""

import random

import yaml

from greenroom.runs.logs import Log

WORDS = [" the", " answer", " is", " 42", ",", " because", " seven", " times", " six", "\n"]
NOISY = ("reward/mean", "critic/explained_variance", "actor/entropy", "actor/kl_ref", "response/mean_length")
OTHERS = ("actor/lr", "critic/lr", "time/step", "time/rollout", "time/actor", "time/critic", "eval/reward")


def episode(texts, step, rng=random, **changes):
    numbers = {name: [round(-rng.random(), 4) for _ in texts] for name in ("logprobs", "values", "advantages")}
    about = {"id": 0, "prompt": "Why?", "reward": 1.0, "end": "stop"}
    return about | {"texts": texts, "observations": {}, "steps": [step] * len(texts), **numbers} | changes


def write_run(folder, steps, tokens=5, episodes=None, **settings):
    """Every step has the same episodes: `episodes`, or three of `tokens` random words."""
    rng = random.Random(0)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": "tiny", "steps": steps} | settings))
    counts = {"actor/updates": 1, "episodes/finished": 64, "episodes/capped": 1, "tokens/sampled": 64 * tokens}
    Log(folder / "metrics.jsonl").append(
        {"step": step, **counts, **{name: rng.random() for name in NOISY + OTHERS}} for step in range(1, steps + 1)
    )
    episodes = episodes or [episode(rng.choices(WORDS, k=tokens), 1, rng) for _ in range(3)]
    forecasts = [[round(rng.random(), 4), round(rng.random(), 4)] for _ in range(96)]
    for step in range(1, steps + 1):
        Log(folder / "details.jsonl").append([{"step": step, "episodes": episodes, "forecasts": forecasts}])
    return folder
