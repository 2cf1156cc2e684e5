import pytest
import torch

from vpntk_dist.common import seeds
from vpntk_dist.engine.objective import Objective
from vpntk_dist.methods.rivals.prompts import Reweighted

TARGETS = {"a": seeds.normal((2, 5), "a"), "b": seeds.normal((1, 3), "b")}
TARGET = torch.cat([TARGETS["a"].flatten(), 2 * TARGETS["b"].flatten()])
SCALE = torch.tensor([1.0] * 10 + [2.0] * 3)


def test_the_three_losses_follow_their_definitions():
    embedding = seeds.normal((1, 13), "embedding")
    mmd = (embedding[0] * SCALE - TARGET).square().sum()
    cosine = 1 - torch.cosine_similarity(embedding[0] * SCALE, TARGET, 0)
    for loss, expected in {"mmd": mmd, "cosine": cosine, "mixed": (mmd + cosine) / 2}.items():
        assert Objective(TARGETS, {"a": 1, "b": 4}, loss)(embedding).item() == pytest.approx(expected.item(), rel=1e-5)


def test_two_parts_do_not_punish_variety():
    objective, draws = (
        Objective(TARGETS, {"a": 1, "b": 4}, "mmd"),
        TARGET / SCALE + seeds.normal((1000, 2, 13), "draws"),
    )
    assert abs(torch.stack([objective(draw) for draw in draws]).mean()) < 1
    assert torch.stack([objective(draw.mean(0, keepdim=True)) for draw in draws]).mean() > 10


def test_the_critic_favours_the_worst_frequency_and_keeps_the_others():
    frequencies = torch.randn(50, 2000, generator=torch.Generator().manual_seed(0))
    critic = Reweighted({"fourier": torch.zeros(1, 100)}, frequencies, "mmd")
    wrong = torch.eye(100)[:, None]
    for _ in range(200):
        critic.update(wrong[7])
    costs = torch.stack([critic(error) for error in wrong[:50]])
    assert costs.argmax() == 7
    assert 2 < costs.max() / costs.min() < 8
