"""Products by Winograd's identity, at every size and on any CPU that can run them, against torch's in fp64."""

import random

import pytest
import torch

from greenroom.models.compiled import library
from greenroom.models.compiled.linear import multiply

pytestmark = pytest.mark.skipif(
    not library.has_compiler() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs gcc on Linux, and AVX2",
)


@pytest.fixture(scope="module")
def built():
    return library.compile_library("-O1", "-mavx2", "-mfma", "-DWINOGRAD_FROM=1")


@pytest.fixture(params=["rows by rows", "rows by columns", "columns by rows", "columns by columns"])
def product(request, built):
    def laid_out(matrix, way):
        return matrix.contiguous() if way == "rows" else matrix.T.contiguous().T

    ways = request.param.split(" by ")
    return lambda left, right, total=None: multiply(built, total, *map(laid_out, (left, right), ways), rounds=False)


def test_it_is_exact_on_small_integers_at_any_shape_and_writes_nowhere_else(product, threads):
    draw = random.Random(0)
    shapes = [[draw.randint(2, draw.choice([9, 40, 400])) for _ in range(3)] for _ in range(40)]
    for rows, depth, width in [*shapes, (2, 1, 1), (11, 1729, 1537), (7, 3456, 20), (130, 289, 3100)]:
        threads(draw.randint(1, 6))
        left, right, framed = (
            torch.randint(-8, 9, shape).float() for shape in [(rows, depth), (depth, width), (rows + 2, width + 2)]
        )
        expected = framed.double()
        expected[1:-1, 1:-1] += left.double() @ right.double()
        product(left, right, framed[1:-1, 1:-1])
        assert torch.equal(framed.double(), expected)
        assert torch.equal(product(left, right).double(), left.double() @ right.double())


@pytest.mark.parametrize("tails", [1, 3], ids=["normal", "heavy tails"])
@pytest.mark.parametrize("mean", [0, 1])
def test_a_result_is_as_exact_as_the_sizes_of_its_own_row_and_column_allow(product, tails, mean):
    left = (torch.randn(60, 700) ** tails + mean) * torch.logspace(-20, 20, 60)[:, None]
    right = torch.randn(700, 50) * torch.logspace(-12, 12, 50)
    sizes = left.double().norm(dim=1)[:, None] * right.double().norm(dim=0)
    assert ((product(left, right) - left.double() @ right.double()) / sizes).abs().max() < 3 * 2**-23


@pytest.mark.parametrize("outlier", [1, 100, 10_000])
def test_large_numbers_that_never_meet_cost_no_more_than_their_product(product, outlier):
    left, right = torch.randn(60, 280), torch.randn(280, 50)
    left[:, 0], right[0], right[1] = outlier, 1 / outlier, outlier
    left[:, 1] = 1 / outlier
    largest = left.abs().amax(1, keepdim=True) * right.abs().amax(0)
    assert ((product(left, right) - left.double() @ right.double()) / largest).abs().max() < 280**0.5 * 2**-22


def test_zeros_give_zeros_and_what_is_not_finite_spoils_only_its_own_row_or_column(product):
    left, right = torch.randn(23, 301), torch.randn(301, 37)
    left[3], right[:, 18] = 0, 0
    clean = product(left, right)
    assert not clean[3].any() and not clean[:, 18].any()
    left[0, 0], left[21, 300], right[7, 1], right[150, 36] = torch.nan, torch.inf, -torch.inf, torch.nan
    found, finite = product(left, right), (left @ right).isfinite()
    assert torch.equal(found.isfinite(), finite) and torch.equal(found[finite], clean[finite])


def test_it_is_the_same_on_any_number_of_threads_but_not_the_plain_product(product, threads):
    left, right = torch.randn(333, 300), torch.randn(300, 100)
    threads(1)
    alone = product(left, right)
    for count in (2, 5, 16):
        threads(count)
        assert torch.equal(product(left, right), alone)
    assert not torch.equal(product(left[:1], right), alone[:1])  # a single row always goes the plain way
