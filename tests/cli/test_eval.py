import json
from pathlib import Path

import pytest


@pytest.fixture
def evaluate(greenroom, llama):
    Path("held_out.csv").write_text("prompt,answer\na,1\nb,0\nc,1\nd,1\n")
    Path("given.py").write_text("def reward(answer):\n    print('noise')\n    return float(answer)\n")
    settings = f"model={llama}", "reward=given.py:reward", "scoring.workers=0", "rollout.max_new_tokens=3"
    return lambda *more: greenroom("eval", *settings, *more)


def test_every_prompt_is_scored_and_standard_output_is_json_alone(evaluate):
    result = evaluate("data.eval=held_out.csv", "eval.samples=2", "eval.temperature=1", "--json")
    metrics = json.loads(result.out)
    assert (metrics["eval/prompts"], metrics["eval/reward"], metrics["eval/pass@2"]) == (4, 0.75, 0.75)
    assert metrics["eval/reward_low"] < 0.75 < metrics["eval/reward_high"]
    assert not Path("runs").exists()


def test_the_plain_output_has_a_figure_on_each_line(evaluate):
    result = evaluate("data.eval=held_out.csv", "eval.max_prompts=2")
    assert dict(map(str.split, result.out.splitlines()))["eval/reward"] == "0.5"


def test_training_prompts_are_not_scored_in_place_of_held_out_ones(evaluate):
    result = evaluate("data.train=held_out.csv")
    assert result.status == 2
    assert "set data.eval" in result.err


@pytest.mark.parametrize("more", [[], ["data.train=set"]])
def test_of_a_folders_splits_the_held_out_one_is_scored(evaluate, more):
    Path("set").mkdir()
    Path("set/train.csv").write_text("prompt,answer\na,0\n")
    Path("set/test.csv").write_text("prompt,answer\nb,1\n")
    assert json.loads(evaluate("data.eval=set", *more, "--json").out)["eval/reward"] == 1


@pytest.mark.parametrize("train", ["missing.csv", "no_answers.txt"])
def test_the_training_data_plays_no_part(evaluate, train):
    Path("no_answers.txt").write_text("a\n")
    assert json.loads(evaluate("data.eval=held_out.csv", f"data.train={train}", "--json").out)["eval/reward"] == 0.75


def test_it_says_which_model_is_scored_and_where_the_trained_one_is(evaluate, llama):
    Path("run/actor").mkdir(parents=True)
    notices = evaluate("data.eval=held_out.csv", "output_dir=run").err
    assert f"Scoring {llama} on 4 rows" in notices
    assert f"add model={Path('run/actor').absolute()}" in notices
