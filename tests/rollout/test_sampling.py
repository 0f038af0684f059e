import pytest
import torch

from greenroom.rollout.sampling import sample


@pytest.mark.parametrize(("vocabulary", "temperature"), [(7, 1.0), (512, 0.7), (700, 1.3)])
@pytest.mark.parametrize("varied", ["episode", "position"])
def test_tokens_follow_the_tempered_distribution(vocabulary, temperature, varied):
    draws = 20_000
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    keys = [(each, 3) if varied == "episode" else (3, each) for each in range(draws)]
    tokens, logprobs = sample(logits.expand(draws, -1), temperature, 0, keys)
    expected = (logits / temperature).softmax(-1)
    torch.testing.assert_close(logprobs, expected.log()[tokens])
    chi_squared = ((tokens.bincount(minlength=vocabulary) - draws * expected) ** 2 / (draws * expected)).sum()
    assert abs(chi_squared - vocabulary) < 4 * (2 * vocabulary) ** 0.5


def test_a_token_depends_on_neither_its_batch_nor_rounding():
    logits = torch.randn(200, 49_152, generator=torch.Generator().manual_seed(0))
    keys = [(each, 9) for each in range(200)]
    together, _ = sample(logits, 1, 5, keys)
    alone = [sample(logits[[row]] + 1e-5 * torch.randn(49_152), 1, 5, [keys[row]])[0].item() for row in range(200)]
    assert together.tolist() == alone != sample(logits, 1, 6, keys)[0].tolist()


def test_temperature_zero_takes_the_likeliest_token():
    assert (
        sample(torch.tensor([[0.0, 0.1, -1.0]] * 20), 0, 0, [(each, 0) for each in range(20)])[0].tolist() == [1] * 20
    )
