"""Training against a real vLLM server, whose weights this replaces. docs/vllm.md gives the commands."""

import json
import os
from contextlib import closing

import httpx2
import pytest
from loops import PROMPTS, loop_for, run, settings_for, spelling

from greenroom import Trainer
from greenroom.errors import RunError
from greenroom.rollout.engine import Request

URL = os.environ.get("GREENROOM_TEST_VLLM", "")
pytestmark = pytest.mark.skipif(not URL, reason="needs a vLLM server's address in GREENROOM_TEST_VLLM")

ROUNDING = 1e-4  # with fp32 on both sides
QUICK = {"advantage.estimator": "grpo", "rollout.max_new_tokens": 6, "rollout.stop": [], "actor.lr": 1e-4}


@pytest.fixture(scope="module")
def model():
    return httpx2.get(f"{URL}/v1/models", trust_env=False).json()["data"][0]["id"]


@pytest.fixture
def settings(tmp_path):
    return QUICK | {"output_dir": str(tmp_path / "run"), "rollout.engine": "vllm", "vllm.servers": [URL]}


def gaps(reports):
    return [report.metrics["actor/logprob_gap"] for report in reports]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"advantage.estimator": "gae", "critic.warmup_steps": 0, "rollout.window": 3, "rollout.temperature": 0.7},
        {"actor.lora": {"rank": 2}, "actor.lr": 1e-3},
    ],
    ids=["whole", "window", "lora"],
)
def test_at_lag_0_every_step_samples_from_the_actor_as_it_stands(changes, model, settings):
    with closing(loop_for(model, settings | changes)) as loop:
        found = gaps(run(loop, 3))
    print(f"log-prob gaps: {found}")
    assert max(found) < ROUNDING


def test_at_lag_1_samples_are_from_the_weights_before(model, settings):
    with closing(loop_for(model, settings | {"rollout.lag": 1})) as loop:
        first, *later = gaps(run(loop, 3))
    assert first < ROUNDING < min(later)


@pytest.mark.parametrize("strings", [[], ["e", " t"], ["q", "z", "x", "j", "e", " t"]])
def test_greedy_responses_and_their_stops_equal_the_embedded_engines(strings, model, settings):
    def responses(engine):
        with closing(loop_for(model, settings | {"rollout.engine": engine, "rollout.stop": strings})) as loop:
            requests = [Request(index, list(range(10 + index, 30)), 20 - index, 16) for index in range(6)]
            loop.engine.generate(requests, 0.0, 0, lambda request: None)
        return [(request.tokens, request.stopped) for request in requests]

    assert responses("vllm") == responses("embedded")


def test_a_resumed_run_sends_its_weights_again_and_samples_as_an_unbroken_one(model, settings, tmp_path):
    def train(name, steps):
        config = settings_for(model, settings | {"steps": 3, "output_dir": str(tmp_path / name)})
        with Trainer(config, reward=spelling, data=PROMPTS) as trainer:
            for _ in range(steps):
                trainer.step()

    def responses(name):
        return [json.loads(line)["response"] for line in (tmp_path / name / "episodes.jsonl").read_text().splitlines()]

    train("broken", 1)
    train("unbroken", 3)
    train("broken", 2)
    assert responses("broken") == responses("unbroken") != []


def test_a_server_that_misses_an_update_is_caught(model, settings, monkeypatch):
    with closing(loop_for(model, settings | {"vllm.max_logprob_gap": 100})) as loop:
        monkeypatch.setattr(loop.engine.transfer, "finish", lambda: None)
        with pytest.raises(RunError, match="is stale"):
            run(loop, 1)


def test_a_server_that_another_run_took_over_is_caught(model, settings):
    with closing(loop_for(model, settings)) as loop:
        loop_for(model, settings).close()
        with pytest.raises(RunError, match="no longer has this run's weights"):
            run(loop, 1)
