"""Megatron's checkpoints of the Llama and Qwen families, under transformers' names.

Tensor parallelism leaves no trace, since the format stores whole tensors. What does vary: layers and experts are
stacked along a first axis or numbered in the key, and gate and up are one tensor or two.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from greenroom.errors import InputError
from greenroom.models.formats.checkpoint import Checkpoint, Shape, Stored
from greenroom.models.formats.distributed import list_distributed

FAMILIES = ("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
MOST_PADDING = 4096  # rows; Megatron pads a vocabulary to a multiple of 128 for each tensor-parallel rank

_TRACKER = "latest_checkpointed_iteration.txt"
_BACKBONE = re.compile(r"(.*?)\b((?:embedding|decoder)\..*)")
_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.*)")
_EXPERT = re.compile(r"mlp\.experts\.(?:experts\.|local_experts\.)?(?:(\d+)\.)?(linear_fc[12]\.weight(?:_[wv])?)(\d+)?")
_TRAINING_STATE = re.compile(r"(^|\.)(optimizer|opt_param_scheduler|rng_state|rerun_state_machine\w*|_extra_state)\b")

_OUTSIDE_LAYERS = {"embedding.word_embeddings.weight": "embed_tokens", "decoder.final_layernorm.weight": "norm"}
_IN_LAYERS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}
_MLP = re.compile(r"(mlp\.(?:shared_experts\.|experts\.\d+\.)?)linear_fc([12])\.(weight|bias)(_[wv])?")
_ORIGINS = {
    **{ours: theirs for theirs, ours in reversed(_IN_LAYERS.items())},
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "self_attention.linear_qkv"),
    **dict.fromkeys(("gate_proj", "up_proj"), "linear_fc1"),
    "down_proj": "linear_fc2",
    **{ours: theirs for theirs, ours in _OUTSIDE_LAYERS.items()},
}

Named = Iterator[tuple[str, Stored]]


def find_iteration(source: str) -> Path | None:
    """The folder with the metadata, if `source` is a Megatron checkpoint or one iteration of it."""
    folder = Path(source)
    if (folder / "config.json").is_file():
        return None
    if (folder / ".metadata").is_file():
        return folder
    if not (folder / _TRACKER).is_file():
        return None
    latest = (folder / _TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", latest):
        raise InputError(f"{folder / _TRACKER} must hold an iteration's number or 'release', not {latest[:40]!r}")
    iteration = folder / (latest if latest == "release" else f"iter_{int(latest):07d}")
    if not (iteration / ".metadata").is_file():
        raise InputError(
            f"{iteration / '.metadata'} is missing, though {_TRACKER} names that iteration. "
            "Megatron checkpoints are read in the torch_dist format only (--ckpt-format torch_dist)."
        )
    return iteration


def open_megatron(source: str, iteration: Path, config: Any) -> Checkpoint:
    """The checkpoint as one of the policy's architecture, which `config` describes."""
    if config.model_type not in FAMILIES:
        raise InputError(
            f"{source} is a Megatron checkpoint, and `model` is of the {config.model_type} family. Only "
            f"{', '.join(FAMILIES)} can be read from Megatron: export this one to a Hugging Face folder first."
        )
    config = copy.deepcopy(config)
    stored = list_distributed(iteration, wanted=lambda key: not _TRAINING_STATE.search(key))
    tensors: dict[str, Stored] = {}
    try:
        for name, tensor in _translate(stored, config):
            if name in tensors:
                raise _Misfit(f"{tensors[name].key} and {tensor.key} are the same tensor")
            tensors[name] = _part(tensor, tensor.shape, torch.clone)  # a view would keep its whole stack in memory
    except _Misfit as misfit:
        raise InputError(f"the backbone of {source} doesn't match the config of `model`: {misfit}") from None
    if embedding := tensors.get("model.embed_tokens.weight"):
        config.vocab_size = embedding.shape[0]
    return Checkpoint(source, config, tensors, foreign_names=_ORIGINS)


class _Misfit(Exception):
    """A tensor that the policy's architecture has no place for."""


def _translate(stored: dict[str, Stored], config: Any) -> Named:
    chunks: dict[str, list[tuple[int, str, Stored]]] = defaultdict(list)
    for key, tensor in stored.items():
        if not (backbone := _BACKBONE.fullmatch(key)):
            yield f"megatron.{key}", tensor  # the head, or something else that the backbone doesn't need
        elif layer := _LAYER.fullmatch(backbone[2]):
            chunks[backbone[1]] += [(index, layer[2], part) for index, part in _unstack(tensor, layer[1])]
        elif backbone[2] in _OUTSIDE_LAYERS:
            name = _OUTSIDE_LAYERS[backbone[2]]
            yield f"model.{name}.weight", _unpad(tensor, config.vocab_size) if name == "embed_tokens" else tensor
        else:
            raise _Misfit(f"{key} has no place in it")

    layers = 0
    for prefix in sorted(chunks, key=lambda prefix: (len(prefix), prefix)):
        indices = [index for index, _, _ in chunks[prefix]]
        first = layers if min(indices) == 0 else 0  # a pipeline chunk may number its own layers from 0
        layers = first + max(indices) + 1
        for index, name, tensor in chunks[prefix]:
            for ours, part in _translate_layer(name, tensor, config):
                yield f"model.layers.{first + index}.{ours}", part


def _translate_layer(name: str, tensor: Stored, config: Any) -> Named:
    if name in _IN_LAYERS:
        yield _IN_LAYERS[name], tensor
    elif name in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
        yield from _split_qkv(tensor, name.rpartition(".")[2], config)
    elif expert := _EXPERT.fullmatch(name):
        for index, part in _unstack(tensor, expert[1] or expert[3]):
            yield from _split_mlp(f"mlp.experts.{index}.{expert[2]}", part)
    else:
        yield from _split_mlp(name, tensor)


def _unstack(tensor: Stored, number: str | None) -> list[tuple[int, Stored]]:
    """The layers or experts in a tensor: the one numbered in its key, or else one for each place on its first axis."""
    if number is not None:
        return [(int(number), tensor)]
    if len(tensor.shape) < 2 or 0 in tensor.shape:
        raise _Misfit(f"{tensor.key} of shape {list(tensor.shape)} is not a stack of layers")
    return [(index, _rows(tensor, index, tensor.shape[1:])) for index in range(tensor.shape[0])]


def _split_qkv(tensor: Stored, kind: str, config: Any) -> Named:
    """The rows go by query group: the group's query heads, then its key head, then its value head."""
    groups = config.num_key_value_heads
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries = config.num_attention_heads // groups * head
    wanted = (groups * (queries + 2 * head), *([config.hidden_size] if kind == "weight" else []))
    if tensor.shape != wanted:
        raise _Misfit(f"{tensor.key} is {list(tensor.shape)} in each layer, not {list(wanted)}")
    for letter, start, size in (("q", 0, queries), ("k", queries, head), ("v", queries + head, head)):

        def take(fused: torch.Tensor, start: int = start, size: int = size) -> torch.Tensor:
            return fused.unflatten(0, (groups, -1)).narrow(1, start, size).flatten(0, 1)

        yield f"self_attn.{letter}_proj.{kind}", _part(tensor, (groups * size, *wanted[1:]), take)


def _split_mlp(name: str, tensor: Stored) -> Named:
    """linear_fc1 is gate, then up; saved apart, they end in _w and _v."""
    if not (match := _MLP.fullmatch(name)) or not tensor.shape:
        raise _Misfit(f"{tensor.key} has no place in it")
    prefix, kind = match[1].replace("shared_experts", "shared_expert"), match[3]
    if match[2] == "2":
        yield f"{prefix}down_proj.{kind}", tensor
    elif match[4]:
        yield f"{prefix}{'gate' if match[4] == '_w' else 'up'}_proj.{kind}", tensor
    else:
        rows, *rest = tensor.shape
        yield f"{prefix}gate_proj.{kind}", _rows(tensor, slice(rows // 2), (rows // 2, *rest))
        yield f"{prefix}up_proj.{kind}", _rows(tensor, slice(rows // 2, None), (rows - rows // 2, *rest))


def _unpad(tensor: Stored, vocab_size: int) -> Stored:
    if len(tensor.shape) != 2 or tensor.shape[0] > vocab_size + MOST_PADDING:
        raise _Misfit(f"{tensor.key} is {list(tensor.shape)}, which is another vocabulary than its {vocab_size} tokens")
    rows = min(tensor.shape[0], vocab_size)
    return _rows(tensor, slice(rows), (rows, tensor.shape[1]))


def _rows(tensor: Stored, rows: int | slice, shape: Shape) -> Stored:
    return _part(tensor, shape, lambda whole: whole[rows])


def _part(tensor: Stored, shape: Shape, take: Callable[[torch.Tensor], torch.Tensor]) -> Stored:
    return tensor._replace(shape=shape, pick=lambda opened: take(tensor.pick(opened)))
