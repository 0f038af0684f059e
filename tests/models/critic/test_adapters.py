import sys

import pytest
import torch
from models.critic.checkpoints import (
    IDS,
    assert_fresh,
    assert_same_weights,
    assert_values,
    edit_json,
    edit_weights,
    load,
    noise,
    plain_values,
    train_adapter,
)
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig
from tiny import save_tiny, tiny_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification

from greenroom.errors import InputError
from greenroom.models.critic import inspect_critic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
CRITIC = {"task_type": "TOKEN_CLS", "target_modules": ["q_proj", "down_proj"]}


@pytest.fixture
def adapter(tmp_path, llama):
    train_adapter(tmp_path, llama, LoraConfig(r=2, **CRITIC))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", LoraConfig(r=2, **CRITIC)),
        ("llama", LoraConfig(r=2, use_dora=True, use_rslora=True, rank_pattern={"q_proj": 4}, **CRITIC)),
        ("llama", LoraConfig(r=2, init_lora_weights="pissa", **CRITIC)),
        ("llama", LoraConfig(r=2, trainable_token_indices=[4, 9], **CRITIC)),
        ("llama", LoraConfig(r=2, task_type="TOKEN_CLS", target_modules=["embed_tokens"])),
        ("qwen2", LoraConfig(r=2, bias="all", modules_to_save=["embed_tokens"], **CRITIC)),
        ("gpt2", LoraConfig(r=2, task_type="TOKEN_CLS", fan_in_fan_out=True)),
        ("mixtral", LoraConfig(r=2, task_type="TOKEN_CLS", target_modules=["q_proj", "w1", "w2", "w3"])),
        ("llama", IA3Config(feedforward_modules=["down_proj"], **CRITIC)),
        ("llama", LoHaConfig(r=2, **CRITIC)),
        ("llama", LoKrConfig(r=2, **CRITIC)),
    ],
)
def test_an_adapter_gives_its_own_values_and_saves_as_a_whole_model(tmp_path, family, config):
    base = save_tiny(tmp_path / "base", family)
    producer = train_adapter(tmp_path / "adapter", base, config)
    before = torch.get_rng_state()
    critic = load(tmp_path / "adapter", base, "keep")
    assert torch.equal(torch.get_rng_state(), before)
    assert_values(critic, producer(IDS).logits[..., 0])
    assert all(parameter.requires_grad for parameter in critic.parameters())
    critic.save_pretrained(tmp_path / "critic")
    assert_same_weights(load(tmp_path / "critic", base, "keep"), critic)


def test_the_adapters_head_replaces_its_bases(tmp_path):
    base = save_tiny(tmp_path / "base", kind=AutoModelForTokenClassification, num_labels=1)
    producer = train_adapter(tmp_path / "adapter", base, LoraConfig(r=2, **CRITIC))
    assert_values(load(tmp_path / "adapter", base), producer(IDS).logits[..., 0])


@pytest.mark.parametrize(
    ("kind", "family", "targets"),
    [
        (AutoModelForCausalLM, "llama", ["q_proj", "lm_head"]),
        (AutoModelForCausalLM, "qwen2", ["q_proj", "lm_head"]),
        (AutoModel, "llama", ["q_proj"]),
    ],
)
def test_a_policy_that_is_an_adapter_gives_its_backbone_and_a_fresh_head(tmp_path, kind, family, targets):
    base = save_tiny(tmp_path / "base", family)
    train_adapter(tmp_path / "adapter", base, LoraConfig(r=2, target_modules=targets), kind)
    producer = train_adapter(tmp_path / "body", base, LoraConfig(r=2, target_modules=["q_proj"]), kind)
    assert_fresh(load(tmp_path / "body"), producer.merge_and_unload())
    if "lm_head" in targets:  # even when tied, an adapter on the output leaves the embeddings alone
        assert torch.equal(
            load(tmp_path / "adapter").backbone.embed_tokens.weight, tiny_model(family).model.embed_tokens.weight
        )


def test_an_adapter_on_both_tied_embeddings_changes_the_backbones_once(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen2")
    config = LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True)
    producer = train_adapter(tmp_path / "adapter", base, config, AutoModelForCausalLM).get_base_model()
    found, expected = load(tmp_path / "adapter").backbone(IDS), producer.model(IDS)
    torch.testing.assert_close(found.last_hidden_state, expected.last_hidden_state, atol=1e-5, rtol=0)


def test_trls_head_is_found_beside_an_adapter(tmp_path, llama):
    producer = train_adapter(tmp_path, llama, LoraConfig(r=2, task_type="CAUSAL_LM"), AutoModelForCausalLM)
    weight, bias = noise(1, 32), noise(1)
    torch.save({"v_head.summary.weight": weight, "v_head.summary.bias": bias}, tmp_path / "pytorch_model.bin")
    assert_values(load(tmp_path, llama), plain_values(producer.get_base_model(), weight, bias))


def test_an_adapter_on_the_head_is_not_dropped(tmp_path):
    base = save_tiny(tmp_path / "base", kind=AutoModelForTokenClassification, num_labels=1)
    train_adapter(tmp_path / "adapter", base, LoraConfig(r=2, target_modules=["q_proj", "score"]))
    with pytest.raises(InputError, match="adapts its value head"):
        inspect_critic(str(tmp_path / "adapter"), base, "auto")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"drop": [f"{QUERY}.lora_B.weight"]}, "layers.0.self_attn.q_proj.lora_B.weight is missing"),
        ({"add": {f"{QUERY}.lora_B.weight": noise(3, 5)}}, "layers.0.self_attn.q_proj.lora_B"),
        ({"add": {f"{QUERY.replace('0', '7')}.lora_B.weight": noise(32, 2)}}, "layers.7.* has no place"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapter, llama, edit, message):
    edit_weights(adapter, file=WEIGHTS, **edit)
    with pytest.raises(InputError, match=message):
        inspect_critic(adapter, llama, "auto")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING adapter"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"base_model_name_or_path": None}, "no base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "/no/such/folder, the base"),
        ({"base_model_name_or_path": "SELF"}, "another adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapter, llama, changes, message):
    edit_json(adapter, SETTINGS, **{key: adapter if value == "SELF" else value for key, value in changes.items()})
    with pytest.raises(InputError, match=message):
        inspect_critic(adapter, llama, "auto")


def test_a_module_that_an_adapter_names_is_not_imported(adapter, llama, tmp_path, monkeypatch):
    (tmp_path / "named_by_adapter.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    edit_json(adapter, SETTINGS, megatron_config={"num_layers": 2}, megatron_core="named_by_adapter")
    load(adapter, llama, "keep")
    assert "named_by_adapter" not in sys.modules
