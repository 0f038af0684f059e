"""LoRA adapters, through peft.

Roles share a frozen base by holding the same tensors in separate module trees. Nothing ever switches adapters, so
no update can reach the wrong one.
"""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from greenroom.config.training import LoraConfig
from greenroom.errors import RunError
from greenroom.models.kernels import linear_layers, weight_and_bias

_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    config: Any  # peft's
    tensors: dict[str, nn.Parameter]  # by their names in peft's file

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        save_file(
            {name: each.detach().cpu() for name, each in self.tensors.items()}, folder / _WEIGHTS, {"format": "pt"}
        )

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        saved = load_file(folder / _WEIGHTS)
        if saved.keys() != self.tensors.keys():
            raise RunError(
                f"The adapter in {folder} is for another base model. Restore the one that the run began with."
            )
        for name, parameter in self.tensors.items():
            parameter.copy_(saved[name])


def add_adapter(
    backbone: PreTrainedModel, lora: LoraConfig, base: str, seed: int, head: nn.Linear | None = None
) -> Adapter:
    """Put an adapter on each linear layer of `backbone`, and freeze the rest. A value `head` is saved with it."""
    import peft

    linear = set(linear_layers(backbone))
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=sorted({name.rpartition(".")[2] for name, each in backbone.named_modules() if each in linear}),
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):  # it warns of GPT-2's layout
        torch.default_generator.manual_seed(seed % 2**63)
        peft.inject_adapter_in_model(config, backbone)
    backbone.eval()
    tensors = {
        f"{backbone.base_model_prefix}.{name.replace('.default.', '.')}": parameter
        for name, parameter in backbone.named_parameters()
        if parameter.requires_grad
    }
    config = copy.deepcopy(config)
    config.base_model_name_or_path, config.task_type = base, "CAUSAL_LM"
    config.target_modules = sorted(config.target_modules)  # a set would be saved in another order each time
    if head is not None:
        tensors |= {f"score.{name}": parameter for name, parameter in head.named_parameters()}
        config.task_type, config.modules_to_save = "TOKEN_CLS", ["score"]
    return Adapter(config, {f"base_model.model.{name}": parameter for name, parameter in tensors.items()})


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """Another module tree over the same tensors."""
    return copy.deepcopy(model, memo={id(parameter): parameter for parameter in model.parameters()})


def share_equal_weights(model: nn.Module, donor: nn.Module) -> None:
    """Drop `model`'s copy of each weight that `donor` has too."""
    offered = dict(donor.named_parameters())
    for name, parameter in list(model.named_parameters()):
        if name in offered and torch.equal(offered[name], parameter):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, offered[name])


@torch.no_grad()
def merged_weights(module: Any) -> Iterator[tuple[nn.Module, Tensor, Tensor | None]]:
    """Each linear layer with its weight and bias, any adapter folded in."""
    if hasattr(module, "get_delta_weight") and linear_layers(module.base_layer) == [module.base_layer]:
        weight, bias = weight_and_bias(module.base_layer)
        delta = module.get_delta_weight("default")
        yield module, weight + (delta.T if module.fan_in_fan_out else delta), bias
    elif linear_layers(module) == [module]:
        yield module, *weight_and_bias(module)
    else:
        for child in module.children():
            yield from merged_weights(child)
