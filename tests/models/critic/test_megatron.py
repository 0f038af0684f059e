import pickle
import re
import sys

import pytest
import torch
from models.critic.checkpoints import Trap, assert_fresh, assert_same_weights, assert_values, load, noise, plain_values
from models.critic.megatron_layout import EMBEDDING, megatron_state, write
from tiny import FAMILIES, save_tiny, tiny_tokenizer
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType
from transformers import AutoConfig, AutoModelForCausalLM

from greenroom.errors import InputError
from greenroom.models.critic import inspect_critic

WEIGHT, BIAS = noise(1, 32), noise(1)
HEAD = {"output_layer.weight": WEIGHT, "output_layer.bias": BIAS}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
OPTIONS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 12},
    "qwen3_moe": EXPERTS,
}


def make_policy(folder, family):
    """A policy with no two tensors alike, not even norms."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=51, **FAMILIES["llama"], **OPTIONS[family])
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    return folder, make_policy(folder, "llama")


@pytest.mark.parametrize("family", OPTIONS)
def test_each_layout_gives_the_exact_backbone_and_the_heads_values(tmp_path, family):
    model = make_policy(tmp_path / "policy", family)
    for layout in ("stacked", "numbered", "apart"):
        critic = load(write(tmp_path / layout, megatron_state(tmp_path / "policy", layout) | HEAD), tmp_path / "policy")
        assert_same_weights(critic.backbone, model.model)
        assert_values(critic, plain_values(model, WEIGHT, BIAS))
    critic.save_pretrained(tmp_path / "critic")
    assert_same_weights(load(tmp_path / "critic", tmp_path / "policy", "keep"), critic)


def test_a_release_or_the_iterations_own_folder_can_be_named(tmp_path, policy):
    write(tmp_path, megatron_state(policy[0]), "release", "\ufeffrelease\r\n")
    assert_fresh(load(tmp_path, policy[0]), policy[1])
    assert_fresh(load(tmp_path / "release", policy[0]), policy[1])


@pytest.mark.parametrize("second_layer", ["layers.0.", "layers.1."])
def test_pipeline_chunks_are_joined_and_named(tmp_path, policy, caplog, second_layer):
    state = {}
    for key, tensor in megatron_state(policy[0], "numbered").items():
        chunk = int("layers.1." in key or "final" in key)
        state[f"model{chunk}.{key.replace('layers.1.', second_layer)}"] = tensor
    critic = load(write(tmp_path / "critic", state | {"model1.output_layer.weight": WEIGHT}), policy[0])
    assert_values(critic, plain_values(policy[1], WEIGHT))

    actor = write(tmp_path / "actor", state | {"model1.output_layer.weight": noise(128, 32)})
    assert_fresh(load(actor, policy[0]), policy[1])
    assert f"{actor} has model1.output_layer.weight (pipeline chunk 1) of shape [128, 32]" in caplog.text

    both = write(tmp_path / "both", state | {f"model{n}.output_layer.weight": WEIGHT for n in range(2)})
    with pytest.raises(InputError, match=r"2 value heads: .*chunk 0.*chunk 1"):
        load(both, policy[0])


def edit_metadata(folder, change):
    path = folder / "iter_0000012" / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    change(metadata)
    path.write_bytes(pickle.dumps(metadata))


def test_a_tensor_is_joined_from_every_ranks_block_or_refused(tmp_path, policy):
    state = megatron_state(policy[0])
    left, right = state[EMBEDDING].chunk(2, dim=1)
    write(tmp_path, state | {EMBEDDING: left.clone(), "right": right.clone()})

    def widen(metadata):
        metadata.state_dict_metadata[EMBEDDING].size = torch.Size([128, 32])

    def add_block(metadata):
        corner = torch.Size([0, 16])
        metadata.state_dict_metadata[EMBEDDING].chunks.append(ChunkStorageMetadata(corner, right.shape))
        metadata.storage_data[MetadataIndex(EMBEDDING, corner)] = metadata.storage_data[MetadataIndex("right", (0, 0))]

    edit_metadata(tmp_path, widen)
    with pytest.raises(InputError, match=f"only a part of {EMBEDDING}"):
        load(tmp_path, policy[0])
    edit_metadata(tmp_path, add_block)
    assert_fresh(load(tmp_path, policy[0]), policy[1])


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("decoder.layers.self_attention.linear_proj.weight", None, "linear_proj.weight) is missing"),
        ("decoder.layers.self_attention.linear_qkv.weight", noise(2, 96, 32), "[96, 32] in each layer, not [64, 32]"),
        ("decoder.layers.mlp.linear_fc1.weight", noise(2, 50, 32), "linear_fc1) is [25, 32], not [48, 32]"),
        ("decoder.layers.mlp.linear_fc2.weight", noise(3, 32, 48), "linear_fc2.weight has no place"),
        ("decoder.layers.self_attention.q_layernorm.weight", noise(2, 8), "q_layernorm.weight has no place"),
        ("decoder.layers.self_attention.linear_qkv.layer_norm_bias", noise(2, 32), "layer_norm_bias has no place"),
        ("decoder.layers.input_layernorm.weight", noise(2, 32), "are the same tensor"),
        ("embedding.position_embeddings.weight", noise(9, 32), "position_embeddings.weight has no place"),
        (EMBEDDING, noise(40, 32), "another vocabulary"),
        (EMBEDDING, noise(5000, 32), "another vocabulary"),
    ],
)
def test_another_architecture_than_the_policys_is_refused(tmp_path, policy, key, tensor, message):
    state = {name: value for name, value in (megatron_state(policy[0]) | {key: tensor}).items() if value is not None}
    with pytest.raises(InputError, match=re.escape(message)):
        inspect_critic(write(tmp_path, state), str(policy[0]), "auto")


def test_another_family_is_refused_by_name(tmp_path, policy):
    source = write(tmp_path / "critic", megatron_state(policy[0]))
    with pytest.raises(InputError, match="of the gemma2 family"):
        inspect_critic(source, save_tiny(tmp_path / "gemma", "gemma2"), "auto")


@pytest.mark.parametrize("file", ["iter_0000012/__0_0.distcp", "iter_0000012/.metadata"])
def test_a_cut_off_or_missing_file_is_named(tmp_path, policy, file):
    write(tmp_path, megatron_state(policy[0]))
    path = tmp_path / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=path.name):
        inspect_critic(str(tmp_path), str(policy[0]), "auto")
    path.unlink()
    with pytest.raises(InputError, match=path.name):
        inspect_critic(str(tmp_path), str(policy[0]), "auto")


@pytest.mark.parametrize("latest", ["", "latest", "-1", "../12"])
def test_a_tracker_that_names_no_iteration_is_refused(tmp_path, policy, latest):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(latest)
    with pytest.raises(InputError, match="must hold an iteration's number"):
        inspect_critic(str(tmp_path), str(policy[0]), "auto")


def test_megatrons_own_classes_are_read_without_megatron(tmp_path, policy, monkeypatch):
    write(tmp_path, megatron_state(policy[0]))
    with monkeypatch.context() as patch:
        plan = type("MCoreSavePlan", (), {"__module__": "megatron"})
        patch.setitem(sys.modules, "megatron", type("module", (), {"MCoreSavePlan": plan}))
        edit_metadata(tmp_path, lambda metadata: vars(metadata).update(all_local_plans=[plan()]))
    assert_fresh(load(tmp_path, policy[0]), policy[1])
    assert "megatron" not in sys.modules


def test_enums_are_read_as_every_python_pickles_them(tmp_path, policy):
    member = type("Member", (), {"__reduce__": lambda _: (getattr, (WriteItemType, "SHARD"))})
    write(tmp_path, megatron_state(policy[0]))
    edit_metadata(tmp_path, lambda metadata: vars(metadata).update(all_local_plans=[member(), WriteItemType.SHARD]))
    assert_fresh(load(tmp_path, policy[0]), policy[1])


def test_metadata_that_holds_code_is_refused_and_not_run(tmp_path, policy):
    write(tmp_path, megatron_state(policy[0]))
    edit_metadata(tmp_path, lambda metadata: vars(metadata).update(planner_data=Trap(tmp_path / "ran")))
    with pytest.raises(InputError, match=r"asks for _?io\.open"):
        inspect_critic(str(tmp_path), str(policy[0]), "auto")
    assert not (tmp_path / "ran").exists()
