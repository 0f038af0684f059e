import pytest
import yaml

from greenroom.config import Config
from greenroom.config.rewards import anchor_reward
from greenroom.errors import InputError
from greenroom.rewards.setup import find_rewards


def mean(completions, **kwargs):
    return [0] * len(completions)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (None, "no reward is named"),
        ([], "the list is empty"),
        (3, "should be a name"),
        ("Maths", "did you mean `math`"),
        ("org/judge", r"\{model: org/judge\}"),
        ("not a module:f", "should be `file.py:name` or `module:name`"),
        ("os:sep", "should be a function"),
        (dict, "should be a function"),
        ("math", "needs an answer"),
        ("exact", "needs an answer"),
        ({"regex": "(?P<answer>.)"}, "group named `answer`"),
        (lambda solution_str, ground_truth: 0, "needs an answer"),
        (lambda completions, solution, **kwargs: 0, "needs an answer"),
        (lambda response, levle: 0, "`levle`, which no column supplies.*level"),
        (lambda *args: 0, "names no parameter"),
        ({"function": lambda response: 0, "kwargs": {"scale": 2}}, "scale"),
        ({"function": "length", "margin": 11}, "at most rollout.max_new_tokens"),
        ([{"function": "length", "name": "a"}, {"regex": ".", "name": "a"}], "two rewards have the name `a`"),
    ],
)
def test_what_can_not_work_is_refused_at_once(find, reward, message):
    with pytest.raises(InputError, match=message):
        find(reward, columns=["level"], has_answer=False)


def test_the_description_has_distinct_names_with_styles_and_weights(find):
    rewards = find(["math", {"function": mean, "weight": 0.5}, "math", {"regex": ".", "name": "math_2"}])
    assert rewards.describe() == "math (built in) + 0.5 x mean_2 (TRL function) + math_3 (built in) + math_2 (built in)"
    assert rewards.model_bytes == 0


def test_a_reward_from_python_wins_over_the_config():
    data = {"columns": [], "has_answer": True, "sample": [], "max_new_tokens": 8}
    assert find_rewards("math", None, **data).describe() == "math (built in)"
    assert find_rewards("math", "exact", **data).describe() == "exact (built in)"


def test_a_verl_file_gets_the_scorer_that_its_data_source_implies(scorer, find, ended, totals):
    sources = ["openai/gsm8k", "lighteval/MATH", "aime2024", "codeforces"]
    episodes = [ended(text, data_source=source) for text, source in zip("7877", sources, strict=True)]
    tasks = [episode.task for episode in episodes]
    assert totals(scorer(None, columns=["data_source"], sample=tasks[:3]), episodes) == [1, 0, 1, None]
    with pytest.raises(InputError, match="fits the data_source 'codeforces'"):
        find(None, columns=["data_source"], sample=tasks)


@pytest.mark.parametrize(
    "reward",
    ["math", {"model": "a/b", "label": 1}, ["f.py:g", {"function": "m:f", "weight": -1, "kwargs": {"a": [1]}}]],
)
def test_the_setting_survives_a_trip_through_yaml(reward):
    config = Config(model="m", reward=reward, scoring={"workers": 0, "timeout": 0.5})
    assert Config(**yaml.safe_load(yaml.safe_dump(config.model_dump()))) == config
    assert config.model_dump()["reward"] == reward


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (["math", {"function": "math", "wieght": 1}], "entry 2: unknown key `wieght`; did you mean `weight`"),
        ({"weight": 1}, "exactly one of"),
        ({"function": "math", "model": "a/b"}, "exactly one of"),
        ({"function": "math", "weight": True}, "`weight` should be a number"),
        ({"function": "math", "weight": float("nan")}, "`weight` should be a finite number"),
        ({"function": "math", "name": "mean"}, "`name` should be"),
        ({"function": "math", "name": "a/b"}, "`name` should be"),
        ({"function": "math", "label": "A"}, "`label` goes only with"),
        ({"function": "math", "margin": 3}, "`margin` goes only with"),
        ({"function": "math", "kwargs": {"a": 1}}, "`kwargs` goes only with"),
        ({"regex": "("}, "`regex` is not a regular expression"),
        ([["math"]], "entry 1: should be a name"),
        (mean, "reward=function"),
    ],
)
def test_a_bad_setting_gets_one_clear_error(reward, message):
    with pytest.raises(InputError, match=message) as caught:
        Config(model="m", reward=reward)
    assert "\n" not in str(caught.value)


def test_only_paths_are_anchored(tmp_path):
    (tmp_path / "judge").mkdir()
    kept = ["math", "package.module:f", {"model": "org/judge"}, {"regex": "a.py"}, None, {"model": 3}]
    paths = ["r.py:f", "r.py", {"function": "sub/../r.py:f", "weight": 2}, {"model": "judge"}, {"model": "./later"}]
    assert anchor_reward(kept + paths, tmp_path) == [
        *kept,
        f"{tmp_path}/r.py:f",
        f"{tmp_path}/r.py",
        {"function": f"{tmp_path}/r.py:f", "weight": 2},
        {"model": f"{tmp_path}/judge"},
        {"model": f"{tmp_path}/later"},
    ]


@pytest.mark.parametrize(
    ("reward", "blind"),
    [
        (lambda prompt, answer: 0, True),
        (lambda prompt, output: 0, True),
        (lambda prompts, solution: 0, True),
        (lambda prompt, completion: 0, False),
        (lambda prompt, **columns: 0, False),
        (lambda prompts, **columns: 0, False),
        (lambda solution_strs: 0, False),
        (lambda texts, prompts, labels: 0, False),
        (["math", "exact", "length", {"regex": "."}], False),
    ],
)
def test_a_reward_that_is_never_given_the_response_is_pointed_out(find, caplog, reward, blind):
    find(reward, columns=["output"]).warn_of_blind_ones()
    assert ("can't tell one response from another" in caplog.text) == blind
