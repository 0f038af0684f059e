import pytest
import torch

from greenroom.algo.losses import kl_estimate, policy_loss, value_loss
from greenroom.config.training import ActorConfig, CriticConfig


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1, 2, -2, -2), (2, 1, -1.28, 0), (0.5, 1, -0.5, -0.5), (0.5, -1, 0.8, 0), (2, -1, 2, 2), (20, -1, 10, 0)],
)
def test_the_clipped_loss_and_its_slope(ratio, advantage, loss, slope):
    logprob = torch.tensor(float(ratio)).log().requires_grad_()
    found, clipped = policy_loss(logprob, torch.tensor(0.0), torch.tensor(float(advantage)), ActorConfig())
    found.backward()
    assert (found.item(), logprob.grad.item(), clipped.item()) == (
        pytest.approx(loss),
        pytest.approx(slope),
        slope == 0,
    )


def test_a_huge_ratio_sends_no_nan_backward():
    logprobs = torch.tensor([0.0, 0.0, -200.0], requires_grad=True)
    loss, _ = policy_loss(logprobs, torch.full((3,), -200.0), torch.tensor([1.0, -1.0, 0.0]), ActorConfig())
    (loss + kl_estimate(logprobs, torch.zeros(3))).sum().backward()
    assert logprobs.grad.isfinite().all()


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    loss = value_loss(torch.tensor([1.0, -1.0, 0.2]), torch.zeros(3), torch.tensor([1.0, 1.0, 1.0]), CriticConfig())
    assert loss.tolist() == pytest.approx([0.4**2 / 2, 2, 0.8**2 / 2])
