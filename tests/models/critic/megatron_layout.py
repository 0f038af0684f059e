"""Checkpoints in Megatron's layout, built row by row and written by torch.distributed.checkpoint."""

import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from models.critic.checkpoints import noise
from safetensors.torch import load_file

EMBEDDING = "embedding.word_embeddings.weight"


def megatron_mlp(layer, ours, theirs, apart):
    gate, up = layer[f"{ours}.gate_proj.weight"], layer[f"{ours}.up_proj.weight"]
    first = {"weight_w": gate, "weight_v": up} if apart else {"weight": torch.cat([gate, up])}
    state = {f"{theirs}.linear_fc1.{name}": tensor for name, tensor in first.items()}
    return state | {f"{theirs}.linear_fc2.weight": layer[f"{ours}.down_proj.weight"]}


def stack(states):
    return {key: torch.stack([state[key] for state in states]) for key in states[0]}


def megatron_layer(layer, apart):
    state = {
        "self_attention.linear_qkv.layer_norm_weight": layer["input_layernorm.weight"],
        "self_attention.linear_proj.weight": layer["self_attn.o_proj.weight"],
    }
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in layer:
            q, k, v = (layer[f"self_attn.{letter}_proj.{kind}"].chunk(2) for letter in "qkv")  # 2 query groups
            state[f"self_attention.linear_qkv.{kind}"] = torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]])
    if "self_attn.q_norm.weight" in layer:
        state |= {f"self_attention.{x}_layernorm.weight": layer[f"self_attn.{x}_norm.weight"] for x in "qk"}
    if "mlp.gate.weight" not in layer:
        state["mlp.linear_fc1.layer_norm_weight"] = layer["post_attention_layernorm.weight"]
        return state | megatron_mlp(layer, "mlp", "mlp", apart)

    state["pre_mlp_layernorm.weight"] = layer["post_attention_layernorm.weight"]
    state["mlp.router.weight"] = layer["mlp.gate.weight"]
    if "mlp.shared_expert_gate.weight" in layer:
        state["mlp.shared_experts.gate_weight"] = layer["mlp.shared_expert_gate.weight"]
        state |= megatron_mlp(layer, "mlp.shared_expert", "mlp.shared_experts", apart)
    if not apart:
        return state | stack([megatron_mlp(layer, f"mlp.experts.{n}", "mlp.experts.experts", False) for n in range(3)])
    for n in range(3):
        state |= megatron_mlp(layer, f"mlp.experts.{n}", f"mlp.experts.experts.{n}", True)
    return state


def megatron_state(policy, layout="stacked"):
    weights = load_file(Path(policy) / "model.safetensors")
    layers = [
        megatron_layer(
            {key.removeprefix(f"model.layers.{n}."): value for key, value in weights.items()}, layout == "apart"
        )
        for n in range(2)
    ]
    state = {
        EMBEDDING: torch.cat([weights["model.embed_tokens.weight"], noise(128 - 51, 32)]),
        "decoder.final_layernorm.weight": weights["model.norm.weight"],
        "decoder.layers.mlp.linear_fc1._extra_state/shard_0_2": b"bytes",
        "decoder.final_layernorm._extra_state": torch.zeros(4, dtype=torch.uint8),
        "optimizer.state.exp_avg.output_layer.weight": noise(1, 32, seed=5),
        f"optimizer.state.fp32_param.{EMBEDDING}": noise(128, 32),
    }
    if layout == "stacked":
        return state | {f"decoder.layers.{key}": tensor for key, tensor in stack(layers).items()}
    return state | {f"decoder.layers.{n}.{key}": tensor for n in range(2) for key, tensor in layers[n].items()}


def write(folder, state, iteration="iter_0000012", latest="12\n"):
    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        dcp.save(state, checkpoint_id=folder / iteration, no_dist=True)
    (folder / "latest_checkpointed_iteration.txt").write_text(latest)
    return str(folder)
