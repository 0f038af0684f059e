"""`format_1/` is a toy run as release 0.1 saved it. Later releases must resume it, so it is never made anew.

Nothing here depends on which tokens are sampled next, or on how a CPU rounds.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs.toy import STEPS, lines, run_toy
from safetensors.torch import load_file

KEPT = Path(__file__).parent / "format_1"
CHECKPOINT = KEPT / "run" / "checkpoints" / "step_3"


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """The kept run, taken to its end at a learning rate of 0."""
    copy = shutil.copytree(KEPT, tmp_path_factory.mktemp("format_1") / "copy")
    return run_toy(copy / "model", copy / "run", "actor.lr=0", "critic.lr=0")


def test_paused_responses_go_on_and_new_ones_follow_them(resumed):
    pool = json.loads((CHECKPOINT / "state.json").read_text())["pool"]
    episodes = {episode["id"]: episode for episode in lines(resumed / "episodes.jsonl")}
    assert pool["paused"]
    for paused in pool["paused"]:
        episode = episodes.pop(paused["id"])
        episode["tokens"] = episode["prompt_ids"] + episode["token_ids"]
        assert episode["row"] == paused["row"]
        for name in ("tokens", "steps", "logprobs", "values", "advantages"):
            assert episode[name][: len(paused[name])] == paused[name]
    assert min(episodes) == pool["started"]
    assert [metrics["step"] for metrics in lines(resumed / "metrics.jsonl")] == [4, 5, 6]


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_weights_and_optimizers_are_those_that_were_saved(resumed, role):
    weights = load_file(CHECKPOINT / role / "model.safetensors")
    torch.testing.assert_close(load_file(resumed / role / "model.safetensors"), weights, rtol=0, atol=0)

    updates = sum(metrics[f"{role}/updates"] for metrics in lines(resumed / "metrics.jsonl"))
    before = load_file(CHECKPOINT / f"{role}_optimizer.safetensors")
    after = load_file(resumed / "checkpoints" / f"step_{STEPS}" / f"{role}_optimizer.safetensors")
    counts = [name for name in before if name.endswith(".step")]
    assert updates and len(counts) == len(weights)
    assert all(after[name] == before[name] + updates for name in counts)
