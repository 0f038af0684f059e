import re
from operator import attrgetter
from pathlib import Path

import pytest

from greenroom.config import load_config
from greenroom.errors import InputError


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("actor.lr=1e-5", 1e-5),
        ("steps=1e3", 1000),
        ("steps=10_000", 10000),
        ("rollout.window=null", None),
        ("critic.model=None", None),
        ('rollout.stop=[".", "\\n"]', [".", "\n"]),
        ("rollout.stop=.", ["."]),
        ("rollout.stop=####", ["####"]),
        ("rollout.stop=\\n\\n", ["\n\n"]),
        ("rollout.stop=1", ["1"]),
        ("rollout.stop=~", ["~"]),
        ("rollout.stop=}", ["}"]),
        ("rollout.stop=null", []),
        ("data.template={question}: answer", "{question}: answer"),
        ("data.template={question}", "{question}"),
        ("data.template=[INST] a=b # {q}", "[INST] a=b # {q}"),
        ('data.template="{q}" or "{r}"', '"{q}" or "{r}"'),
        ("data.template={q}\\nUse \\boxed and \\\\neq", "{q}\nUse \\boxed and \\neq"),
        ('data.system="null"', "null"),
        ("data.answer_column=007", "007"),
        ("data.chat=False", False),
        ("data.chat=auto", "auto"),
        ("data.chat_template_kwargs={think: false, n: 2, s: no}", {"think": False, "n": 2, "s": "no"}),
        ("dtype=BF16", "bf16"),
        ("actor.lora.rank=8", 8),
        ("reward={model: x}", {"model": "x"}),
        ("reward={regex: 12, weight: 2}", {"regex": "12", "weight": 2}),
        ("reward=[math, {function: length, weight: 0.5}]", ["math", {"function": "length", "weight": 0.5}]),
    ],
)
def test_an_override_means_what_was_typed(override, meant):
    value = attrgetter(override.partition("=")[0])(load_config({"model": "m"}, [override]))
    assert (value, type(value)) == (meant, type(meant))


def test_a_number_can_name_a_folder():
    assert load_config(None, ["model=m", "output_dir=123"]).output_dir == str(Path.cwd() / "123")


def test_a_dotted_key_reaches_into_a_reward():
    config = load_config(None, ["model=m", "reward.regex=[0-9]+", "reward.weight=2"])
    assert config.reward == {"regex": "[0-9]+", "weight": 2}


def test_blocks_merge_other_values_are_replaced_and_the_last_override_wins():
    source = {"model": "m", "actor": {"lr": 1, "epochs": 2}, "reward": {"function": "math", "weight": 2}}
    config = load_config(source, ["actor={lr: 3}", "reward={model: x}", "steps=1", "steps=2"])
    assert (config.actor.lr, config.actor.epochs, config.reward, config.steps) == (3, 2, {"model": "x"}, 2)
    assert source["actor"] == {"lr": 1, "epochs": 2}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "is not key=value"),
        ("actor..lr=1", "is not key=value"),
        ("rollout.window=", "has no value"),
        ("rollout.stop=[a", "the value of rollout.stop"),
        ("reward.weight=2", 'reward is "math", which has no keys'),
        ("a." * 2000 + "a=1", "nested more than 32"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_override_is_refused(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config({"model": "m", "reward": "math"}, [override])


def test_a_dict_that_holds_itself_is_refused():
    source = {"model": "m"}
    source["data"] = source
    with pytest.raises(InputError, match="nested more than"):
        load_config(source)
