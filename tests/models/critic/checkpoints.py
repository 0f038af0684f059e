"""What the critic's tests share: writing odd checkpoints, and computing values the plain way."""

import json
from pathlib import Path

import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForTokenClassification

from greenroom.models.critic import inspect_critic, load_critic

IDS = torch.tensor([[4, 9, 50, 17, 2, 30, 8, 8, 21, 1], [44, 5, 6, 7, 31, 12, 40, 3, 19, 27]])


def load(source, policy=None, head="auto"):
    return load_critic(inspect_critic(str(source), str(policy or source), head))


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 4


def edit_weights(folder, add=None, drop=(), prefix="", file="model.safetensors"):
    path = Path(folder) / file
    state = load_file(path)
    assert set(drop) <= set(state)
    state = {prefix + key: tensor.clone() for key, tensor in state.items() if key not in drop}
    save_file(state | (add or {}), path)


def edit_json(folder, file="config.json", **changes):
    path = Path(folder) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def train_adapter(folder, base, config, kind=AutoModelForTokenClassification):
    """Save an adapter whose every trainable tensor has moved."""
    torch.manual_seed(0)
    model = get_peft_model(kind.from_pretrained(base, num_labels=1), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder)
    return model


def plain_values(model, weight, bias=0.0):
    return model.base_model(IDS).last_hidden_state @ weight[0] + bias


def assert_values(critic, expected):
    torch.testing.assert_close(critic(IDS), expected, atol=1e-5, rtol=0)


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def assert_fresh(critic, model):
    assert_same_weights(critic.backbone, model.base_model)
    assert not critic.head.weight.any()
    assert not critic.head.bias.any()


class Trap:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
