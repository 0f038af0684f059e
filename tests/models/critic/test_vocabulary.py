import pytest
import torch
from models.critic.checkpoints import assert_fresh, assert_same_weights, load
from tiny import ALPHABET, save_tiny, tiny_model, tiny_tokenizer

from greenroom.errors import InputError
from greenroom.models.critic import inspect_critic, load_critic


def test_a_smaller_model_of_another_family_may_share_the_vocabulary(tmp_path, llama):
    small = {"n_embd": 16, "n_layer": 1}
    assert_fresh(load(save_tiny(tmp_path, "gpt2", **small), llama), tiny_model("gpt2", **small))


def test_the_same_tokens_in_another_order_are_refused(tmp_path, llama):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer(alphabet=ALPHABET.replace("cd", "dc")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="id 6 is 'd' to the critic and 'c' to the policy"):
        inspect_critic(str(tmp_path), llama, "auto")


@pytest.mark.parametrize("rows", [40, 64])
def test_without_a_tokenizer_another_size_is_refused(tmp_path, llama, rows):
    tiny_model(vocab_size=rows).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"it has {rows} tokens and the policy has 51"):
        inspect_critic(str(tmp_path), llama, "auto")


def test_an_added_token_may_be_the_critics_but_not_the_policys(tmp_path, llama):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[PAD]"])
    tokenizer.save_pretrained(tmp_path)
    tiny_model(vocab_size=52).save_pretrained(tmp_path)
    assert_fresh(load(tmp_path, llama), tiny_model(vocab_size=52))
    with pytest.raises(InputError, match=r"id 51 is nothing to the critic and '\[PAD\]' to the policy"):
        inspect_critic(llama, str(tmp_path), "auto")


def test_the_critic_has_a_row_for_every_id_that_the_policy_can_sample(tmp_path, llama):
    source = inspect_critic(llama, save_tiny(tmp_path, vocab_size=64), "auto")
    critic = load_critic(source)
    expected = torch.cat([tiny_model().model.embed_tokens.weight, torch.zeros(13, 32)])
    assert torch.equal(critic.backbone.embed_tokens.weight, expected)
    assert source.config.vocab_size == critic.backbone.config.vocab_size == 64


@pytest.mark.parametrize(("rows", "policy_rows"), [(51, 51), (64, 51), (51, 64)])
def test_a_saved_critic_needs_no_tokenizer_to_resume(tmp_path, rows, policy_rows):
    policy = save_tiny(tmp_path / "policy", vocab_size=policy_rows)
    tiny_model(vocab_size=policy_rows).save_pretrained(tmp_path / "actor")
    critic = load(save_tiny(tmp_path / "start", vocab_size=rows), policy)
    critic.save_pretrained(tmp_path / "critic")
    assert_same_weights(load(tmp_path / "critic", policy), critic)
    assert_same_weights(load(tmp_path / "critic", tmp_path / "actor"), critic)
    tiny_tokenizer().save_pretrained(tmp_path / "critic")
    assert_same_weights(load(tmp_path / "critic", policy), critic)


def test_a_saved_critic_remembers_its_vocabulary(tmp_path, llama):
    load(llama).save_pretrained(tmp_path / "critic")
    other = save_tiny(tmp_path / "other")
    tiny_tokenizer(alphabet=ALPHABET[::-1]).save_pretrained(other)
    with pytest.raises(InputError, match="trained with another tokenizer"):
        inspect_critic(str(tmp_path / "critic"), other, "auto")
