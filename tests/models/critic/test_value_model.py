import pytest
import torch
from models.critic.checkpoints import IDS, assert_fresh, assert_same_weights, assert_values, load, noise
from tiny import FAMILIES, save_tiny, tiny_model
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_critic_comes_back_bit_for_bit(tmp_path, family):
    policy = save_tiny(tmp_path / "policy", family)
    critic = load(policy)
    assert_fresh(critic, tiny_model(family))
    for parameter in critic.parameters():
        parameter.data += noise(*parameter.shape) / 5
    critic.save_pretrained(tmp_path / "critic")

    again = load(tmp_path / "critic", policy, "keep")
    assert_same_weights(again, critic)
    assert torch.equal(again(IDS), critic(IDS))
    if type(critic.backbone.config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        assert_values(critic, AutoModelForTokenClassification.from_pretrained(tmp_path / "critic")(IDS).logits[..., 0])


def test_a_head_is_as_wide_as_the_last_hidden_state(tmp_path):
    sizes = {
        "hidden_size": 16,
        "word_embed_proj_dim": 8,
        "ffn_dim": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    AutoModelForCausalLM.from_config(AutoConfig.for_model("opt", vocab_size=51, **sizes)).save_pretrained(tmp_path)
    assert load(tmp_path)(IDS).shape == IDS.shape


def test_a_critic_is_fp32_trainable_and_in_eval_mode(tmp_path):
    model = tiny_model().bfloat16()
    model.save_pretrained(tmp_path)
    critic = load(tmp_path)
    assert_fresh(critic, model.float())
    assert all(parameter.requires_grad for parameter in critic.parameters())
    assert not any(module.training for module in critic.modules())


def test_loading_and_saving_print_nothing_and_draw_no_random_number(llama, tmp_path, capfd):
    before = torch.get_rng_state()
    load(llama).save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    assert tuple(capfd.readouterr()) == ("", "")


def test_saving_leaves_the_model_alone_and_its_attention_out(llama, tmp_path):
    AttentionInterface.register("only_at_run_time", AttentionInterface()["sdpa"])
    critic = load(llama)
    critic.backbone.set_attn_implementation("only_at_run_time")
    before = critic.backbone.config.to_dict()
    critic.save_pretrained(tmp_path)
    assert "only_at_run_time" not in (tmp_path / "config.json").read_text()
    assert critic.backbone.config._attn_implementation == "only_at_run_time"
    assert critic.backbone.config.to_dict() == before


def test_other_weights_can_be_saved_in_the_models_place(llama, tmp_path):
    critic = load(llama)
    state = {key: tensor + 1 for key, tensor in critic.state_dict().items()}
    critic.save_pretrained(tmp_path, state)
    torch.testing.assert_close(load(tmp_path).state_dict(), state, atol=0, rtol=0)
