"""PPO, T-PPO and GRPO on a long-tailed task: tuned alike, compared on fresh seeds, then T-PPO's parts ablated.

Finished runs are kept in the folder, so the study can be stopped and started again. After changing the task or
Greenroom, use another folder.
"""

import argparse
import math
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from runner import COSTS, Curve, Trial, curves

Settings = dict[str, Any]

TUNING_SEEDS, ABLATION_SEEDS, REPORTED_SEEDS = (100, 101), (100, 101, 102), (0, 1, 2, 3, 4)
AUTO_SEEDS = tuple(range(20))  # five can't tell apart two runs as close as `auto` and the hand-set one
TOKEN_BUDGET = 100_000  # a run's final reward is taken here, or at its end if it never samples so many

PARTS = ["compare", "auto", "ablate"]

_CRITIC = {"critic.lr": 3e-3, "advantage.lam": 1}
_SHARED = [{"actor.lr": lr, "actor.positive_lm_coef": lm} for lr, lm in product([2e-3, 6e-3], [0, 1])]
_WHITENING = [{"advantage.whiten": each} for each in ("true", "false")]
_GROUPS = [{"rollout.prompts": 64 // samples, "rollout.samples": samples} for samples in (4, 8)]
_WINDOW = {"rollout.window": 32, "advantage.cut": "critic", "critic.warmup_steps": 0}
GRIDS = {
    "PPO": [{"steps": 60, **_CRITIC, **one, **other} for one, other in product(_SHARED, _WHITENING)],
    "T-PPO": [{"steps": 90, **_CRITIC, **_WINDOW, **one, **other} for one, other in product(_SHARED, _WHITENING)],
    "GRPO": [{"steps": 60, "advantage.estimator": "grpo", **one, **other} for one, other in product(_SHARED, _GROUPS)],
}
_AUTO = {"rollout.window": "auto", "critic.warmup_steps": "auto"}
_DROP = {"advantage.cut": "drop"}
VARIANTS: dict[str, tuple[str, Settings]] = {
    "T-PPO, lag 1": ("T-PPO", {"rollout.lag": 1}),
    "PPO, no LM loss": ("PPO", {"actor.positive_lm_coef": 0}),
    "T-PPO, no LM loss": ("T-PPO", {"actor.positive_lm_coef": 0}),
}
ABLATIONS: list[Settings] = [
    {},
    {"advantage.whiten": "true"},
    {"advantage.whiten": "scale"},
    {"critic.warmup_steps": 8},
    {"critic.epochs": 2},
    {"critic.epochs": 4},
    {"advantage.cut": "repeat"},
    {"advantage.edge_tokens": 4},
    {"advantage.lam": 0.95},
    {"advantage.lam": 0.95, "advantage.length_alpha": 0.5},
    {"rollout.window": 16, "steps": 150},
    {"rollout.window": 64, "steps": 60},
]


@dataclass(frozen=True)
class Study:
    folder: Path
    processes: int

    def run(self, configurations: list[Settings], seeds: tuple[int, ...]) -> list[list[Curve]]:
        trials = [Trial(settings, seed) for seed in seeds for settings in configurations]
        found = curves(self.folder, trials, self.processes)
        return [found[index :: len(configurations)] for index in range(len(configurations))]

    def tune(self, method: str) -> tuple[Settings, list[Curve]]:
        """The settings with the highest mean reward over the token budget: soon and high both count."""
        results = self.run(GRIDS[method], TUNING_SEEDS)
        areas = [np.mean([rewards_over(curve, 0) for curve in each]) for each in results]
        best = int(np.argmax(areas))
        print(f"{method}: {_spelt(GRIDS[method][best])}; areas {np.round(areas, 3).tolist()}", flush=True)
        return GRIDS[method][best], results[best]


def rewards_over(curve: Curve, first_token: float) -> float:
    tokens = np.linspace(first_token, TOKEN_BUDGET)
    return float(np.interp(tokens, _column(curve, "tokens"), _column(curve, "reward")).mean())


def final_reward(curve: Curve) -> float:
    return rewards_over(curve, 0.9 * TOKEN_BUDGET)


def cost_of(target: float, curve: Curve, cost: str) -> float:
    """What the run had spent when its reward first rose through the target."""
    for before, after in pairwise(curve):
        if after["reward"] >= target:
            return float(np.interp(target, [before["reward"], after["reward"]], [before[cost], after[cost]]))
    return math.inf


def table(target: float, results: dict[str, list[Curve]], costs: list[str]) -> None:
    print("\n| | " + " | ".join(cost.replace("_", " ") for cost in costs) + " | final reward | range |")
    print("| --- " * (len(costs) + 3) + "|")
    for name, found in results.items():
        spent = [median(cost_of(target, curve, cost) for curve in found) for cost in costs]
        cells = ["never" if math.isinf(each) else f"{each:,.{1 if each < 100 else 0}f}" for each in spent]
        finals = sorted(map(final_reward, found))
        print(f"| {name} | {' | '.join(cells)} | {median(finals):.3f} | {finals[0]:.2f} to {finals[-1]:.2f} |")


def plot(target: float, results: dict[str, list[Curve]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for panel, cost in zip(panels, COSTS, strict=True):
        for name, found in results.items():
            spent = np.linspace(0, min(curve[-1][cost] for curve in found), 100)
            rewards = np.array([np.interp(spent, _column(curve, cost), _column(curve, "reward")) for curve in found])
            panel.plot(spent, np.median(rewards, 0), label=name)
            panel.fill_between(spent, rewards.min(0), rewards.max(0), alpha=0.15)
        panel.axhline(target, color="grey", linestyle=":", label="target")
        panel.set_xlabel(cost.replace("_", " "))
        panel.locator_params(axis="x", nbins=5)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out reward")
    panels[-1].legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=110)


def judge_auto(study: Study, target: float, tuned: Settings) -> None:
    by_hand = {"hand-set": tuned, "hand-set, `cut: drop`": tuned | _DROP}
    by_itself = {"both auto": tuned | _AUTO, "both auto, `cut: drop`": tuned | _AUTO | _DROP | {"steps": 130}}
    compared = by_hand | by_itself
    results = dict(zip(compared, study.run(list(compared.values()), AUTO_SEEDS), strict=True))
    table(target, results, list(COSTS))
    seconds = {name: [cost_of(target, curve, "seconds") for curve in found] for name, found in results.items()}
    best = min(median(seconds[name]) for name in by_hand)
    for name, spent in seconds.items():
        stalled = f"{spent.count(math.inf)} of {len(spent)} seeds never reach the target"
        print(f"{name}: {median(spent) / best:.2f} times the time of the best hand-set run; {stalled}.")


def _column(curve: Curve, name: str) -> list[float]:
    return [point[name] for point in curve]


def _spelt(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items() if key != "steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/study"))
    parser.add_argument("--processes", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    asked = parser.parse_args()
    study = Study(asked.folder.absolute(), asked.processes)

    ppo, tuned = study.tune("PPO")
    start = tuned[0][0]
    target = start["reward"] + 0.9 * (np.mean(list(map(final_reward, tuned))) - start["reward"])
    print(
        f"The model starts at {start['reward']:.3f}, or {start['greedy']:.3f} when greedy. The target is {target:.3f}."
    )
    best = {"PPO": ppo, "T-PPO": study.tune("T-PPO")[0], "GRPO": study.tune("GRPO")[0]}
    if "compare" in asked.parts:
        compared = best | {name: best[method] | change for name, (method, change) in VARIANTS.items()}
        results = dict(zip(compared, study.run(list(compared.values()), REPORTED_SEEDS), strict=True))
        table(target, results, list(COSTS))
        plot(target, {name: results[name] for name in best}, study.folder / "curves.png")
    if "auto" in asked.parts:
        judge_auto(study, target, best["T-PPO"])
    if "ablate" in asked.parts:
        ablated = study.run([best["T-PPO"] | change for change in ABLATIONS], ABLATION_SEEDS)
        names = [f"`{_spelt(change)}`" if change else "as tuned" for change in ABLATIONS]
        table(target, dict(zip(names, ablated, strict=True)), ["decode_steps", "tokens"])


if __name__ == "__main__":
    main()
