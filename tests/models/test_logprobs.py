"""The vocabulary projection fused with its log-probs, against torch's plain operators."""

import pytest
import torch
from loops import relative_error
from torch.nn.functional import linear

from greenroom.models import kernels, logprobs
from greenroom.models.compiled.library import has_compiler, library
from greenroom.models.logprobs import Projection, from_features, from_logits
from greenroom.models.rowwise import CompiledRowwise, Rowwise


@pytest.mark.parametrize("block", [7, 256, 4096])
@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1, None, 1), (0.5, None, 0.7), (2, 3.0, 1.3)])
@pytest.mark.parametrize("entropy_coef", [0, 0.3])
@pytest.mark.parametrize("compiled", [False, *[True] * has_compiler()])
def test_the_fused_projection_equals_the_plain_one(
    monkeypatch, compiled, block, scale, softcap, temperature, entropy_coef
):
    monkeypatch.setattr(logprobs, "CPU_BLOCK", block)
    torch.manual_seed(0)
    leaves = features, weight, bias = [
        torch.randn(shape).div(4).requires_grad_() for shape in [(9, 256), (300, 256), 300]
    ]
    products = kernels.Products("onednn" if kernels.has_onednn() else "torch")
    rowwise = CompiledRowwise(library()) if compiled else Rowwise()
    head = Projection(weight, bias, scale, softcap, torch.float32, products, rowwise)
    tokens, shares = torch.tensor([0, 6, 7, 8, 255, 256, 299, 299, 150]), torch.randn(9)

    def results(chosen, entropy):
        (shares @ (chosen + entropy_coef * entropy if entropy_coef else chosen)).backward()
        return chosen, entropy, *map(_taken, leaves)

    found = results(*from_features(features, tokens, temperature, head))
    expected = results(*from_logits(head.finish(linear(features, weight, bias)), tokens, temperature))
    assert max(map(relative_error, found, expected)) < 5e-6


def _taken(leaf):
    gradient, leaf.grad = leaf.grad, None
    return gradient
