"""Runs the study's configurations through the command line, each once, and keeps their learning curves."""

import hashlib
import json
import multiprocessing
import shutil
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import countdown
import torch

import greenroom.build  # noqa: F401  (imported once here, and not by every run)
from greenroom.cli import main as greenroom_main

COSTS = {"seconds": "time/step", "decode_steps": "rollout/decode_steps", "tokens": "tokens/sampled"}
POINTS = 30  # on a curve

COMMON = {
    "reward": f"{countdown.__file__}:reward",
    "device": "cpu",
    "dtype": "fp32",
    "scoring.workers": 0,
    "rollout.prompts": 64,
    "rollout.samples": 1,
    "rollout.max_new_tokens": 256,
}

Curve = list[dict[str, float]]


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    seed: int

    def arguments(self) -> list[str]:
        settings = {**self.settings, "seed": self.seed}
        return [f"{key}={'null' if value is None else value}" for key, value in sorted(settings.items())]


def curves(folder: Path, trials: Sequence[Trial], processes: int) -> list[Curve]:
    torch.set_num_threads(1)  # a model this small gains nothing from more, so each run has one core
    if not (folder / "model" / "model.safetensors").exists():
        countdown.prepare(folder)
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
        return pool.map(partial(_curve, folder), trials, chunksize=1)


def _curve(folder: Path, trial: Trial) -> Curve:
    run = folder / "runs" / hashlib.sha256(repr(trial.arguments()).encode()).hexdigest()[:12]
    if not (saved := run.with_suffix(".json")).exists():
        _train(folder, run, trial)
        saved.write_text(json.dumps({"arguments": trial.arguments(), "curve": _examine(folder, run)}))
        shutil.rmtree(run / "checkpoints")
    return json.loads(saved.read_text())["curve"]


def _train(folder: Path, run: Path, trial: Trial) -> None:
    places = {"model": folder / "model", "data.train": folder / "prompts.jsonl", "output_dir": run}
    saving = {"checkpoint.every": max(trial.settings["steps"] // POINTS, 1), "checkpoint.keep": 2 * POINTS + 1}
    arguments = Trial({**COMMON, **places, **saving, **trial.settings}, trial.seed).arguments()
    run.parent.mkdir(exist_ok=True)
    with run.with_suffix(".log").open("w") as log, redirect_stderr(log), redirect_stdout(log):
        try:
            greenroom_main(["train", *arguments])
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"A run failed: see {log.name}") from None


def _examine(folder: Path, run: Path) -> Curve:
    """Each checkpoint's held-out reward, with all that the run had spent by then, warm-up included."""
    examiner = countdown.Examiner()
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    spent = {cost: [0, *accumulate(step[metric] for step in steps)] for cost, metric in COSTS.items()}
    actors = {int(path.name.removeprefix("step_")): path / "actor" for path in (run / "checkpoints").glob("step_*")}
    return [
        {"step": step, **examiner.score(actor), **{cost: totals[step] for cost, totals in spent.items()}}
        for step, actor in sorted({0: folder / "model", **actors}.items())
    ]
