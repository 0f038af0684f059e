"""Each special kernel, against torch's plain operators."""

import random

import pytest
import torch
from loops import relative_error
from torch.nn.functional import linear

from greenroom.models import few_rows, kernels, logprobs
from greenroom.models.logprobs import Projection, from_features, from_logits

needs_compiler = pytest.mark.skipif(not few_rows.has_compiler(), reason="needs gcc on Linux")


@needs_compiler
@pytest.mark.parametrize("flags", [["-march=native"], [], ["-DLANES=16"]], ids=["native", "baseline", "widest"])
def test_the_decode_kernel_equals_linear_at_any_shape(flags):
    built, draw = few_rows.compile_library("-O1", "-fopenmp", "-fPIC", *flags), random.Random(0)
    torch.manual_seed(0)
    for rows in [*range(20), 100]:
        depth, width = draw.randint(1, 70), draw.randint(1, 130)
        weight = draw.choice([torch.randn(width, depth), torch.randn(depth, width).T])
        bias, inputs = draw.choice([None, torch.randn(width)]), torch.randn(rows, 1, 2 * depth)[..., ::2]
        found = few_rows.PackedLinear(built, weight, bias)(inputs)
        torch.testing.assert_close(found, linear(inputs, weight, bias), atol=2e-5, rtol=0)


@needs_compiler
@pytest.mark.parametrize("inputs", [torch.zeros(2, 5), torch.zeros(2, 4, dtype=torch.float16)])
def test_the_decode_kernel_refuses_what_it_would_misread(inputs):
    with pytest.raises(ValueError, match="fp32 rows of 4"):
        few_rows.PackedLinear(few_rows.library(), torch.zeros(3, 4), None)(inputs)


def test_sampling_works_with_no_compiler(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(few_rows, "library", few_rows.library.__wrapped__)  # with nothing cached
    weight, inputs = torch.randn(256, 256), torch.randn(3, 256)
    found = kernels.frozen_linear(weight, None, torch.float32, "compiled")(inputs)
    assert relative_error(found, linear(inputs, weight)) < 1e-6
    assert not few_rows.has_compiler() and "did not compile" in caplog.text


@pytest.mark.parametrize("block", [7, 256, 4096])
@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1, None, 1), (0.5, None, 0.7), (2, 3.0, 1.3)])
@pytest.mark.parametrize("entropy_coef", [0, 0.3])
def test_the_fused_projection_equals_the_plain_one(monkeypatch, block, scale, softcap, temperature, entropy_coef):
    monkeypatch.setattr(logprobs, "CPU_BLOCK", block)
    torch.manual_seed(0)
    leaves = features, weight, bias = [
        torch.randn(shape).div(4).requires_grad_() for shape in [(9, 256), (300, 256), 300]
    ]
    head = Projection(weight, bias, scale, softcap, torch.float32, kernels.has_onednn())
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
