import random

import pytest
import torch
from models.critic.checkpoints import (
    IDS,
    assert_fresh,
    assert_values,
    edit_json,
    edit_weights,
    load,
    noise,
    plain_values,
)
from tiny import save_tiny, tiny_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from greenroom.errors import InputError
from greenroom.models.critic import inspect_critic, load_critic
from greenroom.models.critic.head import HEAD_NAMES, decide_head
from greenroom.models.formats.checkpoint import Stored

WEIGHT, BIAS = noise(1, 32), noise(1)
TRL_HEAD = {"v_head.summary.weight": WEIGHT, "v_head.summary.bias": BIAS}


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_token_classifier_gives_its_own_values(tmp_path, family, caplog):
    producer = tiny_model(family, kind=AutoModelForTokenClassification, num_labels=1)
    (producer.classifier if family == "gpt2" else producer.score).bias.data.fill_(0.3)
    producer.save_pretrained(tmp_path)
    assert_values(load(tmp_path), producer(IDS).logits[..., 0])
    assert not caplog.records


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reward_model_gives_its_score_at_the_last_token_with_a_zero_bias(tmp_path, family):
    producer = tiny_model(family, kind=AutoModelForSequenceClassification, num_labels=1)
    producer.save_pretrained(tmp_path)
    critic = load(tmp_path, head="keep")
    torch.testing.assert_close(critic(IDS)[:, -1:], producer(IDS).logits, atol=1e-5, rtol=0)
    assert critic.head.bias.tolist() == [0]


@pytest.mark.parametrize("prefix", ["", "pretrained_model.", "module.pretrained_model."])
def test_trls_head_is_kept_beside_the_language_models(folder, prefix):
    edit_weights(folder, add=TRL_HEAD, prefix=prefix)
    assert_values(load(folder), plain_values(tiny_model(), WEIGHT, BIAS))


@pytest.mark.parametrize("key", ["lm_head.weight", "reward_head.weight", "value_head.weight", "critic.score.weight"])
def test_a_scalar_head_is_kept_under_each_known_name(folder, key):
    edit_weights(folder, add={key: WEIGHT})
    assert_values(load(folder), plain_values(tiny_model(), WEIGHT))


@pytest.mark.parametrize("normalise", [True, False])
def test_openrlhfs_normalisation_is_applied_once(folder, tmp_path_factory, normalise):
    edit_weights(folder, add={"my_head.weight": WEIGHT}, drop=["lm_head.weight"])
    edit_json(folder, value_head_prefix="my_head", normalize_reward=normalise, mean=0.7, std=2.5)
    raw = plain_values(tiny_model(), WEIGHT)
    expected = (raw - 0.7) / 2.5 if normalise else raw
    saved = tmp_path_factory.mktemp("saved")
    load(folder).save_pretrained(saved)
    assert_values(load(folder), expected)
    assert_values(load(saved), expected)
    assert_fresh(load(folder, head="reset"), tiny_model())


@pytest.mark.parametrize("std", [0, -1.0, "wide", None, float("nan")])
def test_a_normalisation_that_cannot_be_applied_is_refused(folder, std):
    edit_weights(folder, add={"score.weight": WEIGHT})
    edit_json(folder, normalize_reward=True, mean=0.0, std=std)
    with pytest.raises(InputError, match="std above 0"):
        inspect_critic(folder, folder, "auto")


@pytest.mark.parametrize(
    ("tied", "add", "found", "wanted"),
    [
        (True, {}, "no value head", "[1, 32]"),
        (False, {}, "lm_head.weight of shape [51, 32]", "[1, 32]"),
        (False, {"score.weight": noise(2, 32)}, "score.weight of shape [2, 32]", "[1, 32]"),
        (False, {"score.weight": noise(1, 16)}, "score.weight of shape [1, 16]", "[1, 32]"),
        (False, {"score.weight": noise(32)}, "score.weight of shape [32]", "[1, 32]"),
        (False, {"score.weight": WEIGHT, "score.bias": noise(2)}, "score.bias of shape [2]", "[1]"),
    ],
)
def test_an_unusable_head_is_made_afresh_on_an_exact_backbone_with_one_warning(
    tmp_path, caplog, tied, add, found, wanted
):
    folder = save_tiny(tmp_path, tie_word_embeddings=tied)
    edit_weights(folder, add=add)
    source = inspect_critic(folder, folder, "auto")
    assert not source.head_kept
    assert not caplog.records

    assert_fresh(load_critic(source), tiny_model(tie_word_embeddings=tied))
    [warning] = caplog.records
    assert warning.levelname == "WARNING"
    assert all(part in warning.getMessage() for part in (folder, found, wanted))
    with pytest.raises(InputError, match=r"critic\.head is keep") as refusal:
        inspect_critic(folder, folder, "keep")
    assert source.head_reason in str(refusal.value)


def test_two_heads_are_listed_and_reset_settles_it(folder):
    edit_weights(folder, add={**TRL_HEAD, "score.weight": noise(1, 32, seed=2)})
    with pytest.raises(InputError, match=r"2 value heads: score\.weight .*, v_head\.summary\.weight"):
        inspect_critic(folder, folder, "auto")
    assert_fresh(load(folder, head="reset"), tiny_model())


def test_a_trained_head_of_unknown_name_is_refused_until_it_is_named(folder):
    edit_weights(folder, add={"regression.weight": WEIGHT, "regression.bias": BIAS})
    with pytest.raises(InputError, match='"value_head_prefix": "regression"'):
        inspect_critic(folder, folder, "auto")
    edit_json(folder, value_head_prefix="regression")
    assert_values(load(folder), plain_values(tiny_model(), WEIGHT, BIAS))


def test_the_last_layer_of_a_deeper_head_is_not_taken_for_the_whole(folder):
    edit_weights(folder, add={"score.0.weight": noise(32, 32), "score.2.weight": WEIGHT})
    with pytest.raises(InputError, match=r"score\.2\.weight .* unknown layout"):
        inspect_critic(folder, folder, "auto")


def test_a_head_that_is_not_finite_is_refused(folder):
    edit_weights(folder, add={"score.weight": WEIGHT / 0})
    with pytest.raises(InputError, match="NaN or infinity"):
        load(folder)


def test_a_scalar_head_is_kept_or_refused_whatever_surrounds_it():
    rng = random.Random(0)
    for _ in range(500):
        keys = [f"{rng.choice(['', 'model1.', 'a.b.'])}{rng.choice([*HEAD_NAMES, 'odd'])}.weight" for _ in range(3)]
        tensors = {key: Stored(key, rng.choice([(1, 8), (2, 8), (50, 8), (8,)]), None, None) for key in keys}
        scalar = [tensor for tensor in tensors.values() if tensor.shape == (1, 8)]
        if len(scalar) > 1 or any("odd" in tensor.key for tensor in scalar):
            with pytest.raises(InputError):
                decide_head("checkpoint", tensors, 8, "auto")
        else:
            assert decide_head("checkpoint", tensors, 8, "auto").weight == next(iter(scalar), None)
        assert decide_head("checkpoint", tensors, 8, "reset").weight is None
