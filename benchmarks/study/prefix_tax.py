"""How many tokens each role reads for one that is sampled, with a window and without. Run study.py first."""

import argparse
from collections import Counter
from pathlib import Path

import torch
from runner import COMMON, Trial
from study import GRIDS

from greenroom.build import build
from greenroom.config import load_config
from greenroom.plan import make_plan

STEPS = 30


def tokens_read(folder: Path, method: str) -> dict[str, float]:
    files = {"model": folder / "model", "data.train": folder / "prompts.jsonl"}
    recipe = {"actor.positive_lm_coef": 1, "advantage.whiten": "false"}
    loop = build(make_plan(load_config(None, Trial({**COMMON, **files, **GRIDS[method][0], **recipe}, 0).arguments())))
    read = Counter[str]()

    def count(role: str) -> None:
        def hook(_: object, inputs: tuple, __: object) -> None:
            read["sampler" if torch.is_inference_mode_enabled() else role] += inputs[0].numel()

        loop.roles[role].network.backbone.get_input_embeddings().register_forward_hook(hook)

    for role in loop.roles:
        count(role)
    sampled = sum(loop.step(step).metrics["tokens/sampled"] for step in range(1, STEPS + 1))
    return {role: round(tokens / sampled, 2) for role, tokens in read.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/study"))
    folder = parser.parse_args().folder.absolute()
    for method in ("PPO", "T-PPO"):
        print(method, tokens_read(folder, method))


if __name__ == "__main__":
    main()
