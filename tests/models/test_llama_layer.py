"""A Llama's layer in C, against transformers' own in fp64, one sequence at a time."""

import random
from dataclasses import replace

import pytest
import torch
from loops import relative_error
from tiny import tiny_model

from greenroom.models.compiled import library, llama_layer
from greenroom.models.kernels import Products
from greenroom.models.networks import Compute, PolicyNetwork
from greenroom.models.packing import Query, pack

pytestmark = pytest.mark.skipif(not library.has_compiler(), reason="needs gcc on Linux")

COMPUTE = Compute(torch.device("cpu"), torch.float32, Products("compiled"), row_tokens=500, compiled=True)
MODELS = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"hidden_size": 300, "intermediate_size": 333, "num_attention_heads": 5, "num_key_value_heads": 1}),
    ("mistral", {}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("qwen3", {"head_dim": 70}),  # wider than the model
]


@pytest.fixture
def calls(monkeypatch):
    seen, forward = [], llama_layer.forward
    monkeypatch.setattr(llama_layer, "forward", lambda *each, **named: seen.append(1) or forward(*each, **named))
    return seen


def network_of(family, changes, compute=COMPUTE):
    model = tiny_model(family, num_hidden_layers=3, **changes)
    for each in model.parameters():
        if each.ndim == 1:  # they start as ones and zeros, which would hide much
            each.data.uniform_(0.5, 1.5)
    network = PolicyNetwork(model, compute)
    network.use_tuned_path(True)
    return network


def random_row(draw):
    sequences = [[draw.randint(2, 4) for _ in range(draw.randint(2, 40))] for _ in range(draw.randint(1, 5))]
    [row] = pack([Query(each, range(len(each) // 2, len(each))) for each in sequences], 500)
    return row


def plain_features(model, row):
    tokens = torch.tensor(row.tokens)
    return torch.cat([model(tokens[None, each.path]).last_hidden_state[0, each.wanted] for each in row.branches])


@pytest.mark.parametrize(("family", "changes"), MODELS)
@pytest.mark.parametrize("case", ["plain", "checkpointed", "partly frozen"])
def test_features_and_gradients_that_add_up_over_rows(family, changes, case, calls, threads):
    draw = random.Random(f"{family}{changes}{case}")
    threads(draw.randint(1, 4))
    network = network_of(family, changes, replace(COMPUTE, row_tokens=1) if case == "checkpointed" else COMPUTE)
    for each in network.backbone.parameters():
        each.requires_grad_(case != "partly frozen" or draw.random() < 0.5)
    plain = tiny_model(family, num_hidden_layers=3, **changes).base_model.double()
    plain.load_state_dict(network.backbone.state_dict())

    for row in (random_row(draw), random_row(draw)):
        found, expected = network.features(row), plain_features(plain, row)
        assert relative_error(found, expected) < 1e-5
        found.backward(pull := torch.randn_like(found))
        expected.backward(pull.double())

    assert calls
    for (name, ours), theirs in zip(network.backbone.named_parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4 if ours.requires_grad else ours.grad is None, name


@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_with_rounded_products_it_equals_the_layer_in_python(family, changes, calls, monkeypatch):
    row, compute = random_row(random.Random(0)), replace(COMPUTE, products=Products("compiled", rounds=True))

    def results():
        network = network_of(family, changes, compute)
        (features := network.features(row)).backward(torch.randn_like(features))
        return features, *(each.grad for each in network.backbone.parameters())

    found = results()
    monkeypatch.setattr(llama_layer, "has_adapter", lambda _: True)
    assert max(relative_error(one, other) for one, other in zip(found, results(), strict=True)) < 1e-6
    assert len(calls) == 2


def test_a_second_backward_pass_is_refused_as_the_first_wrote_over_what_it_needs():
    network, row = network_of("llama", {}), random_row(random.Random(0))
    total = network.features(row).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
