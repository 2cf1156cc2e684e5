import pytest
import scipy.linalg
import torch

from vpntk_dist.common import seeds
from vpntk_dist.evaluation.fidelity import covered, frechet_distance
from vpntk_dist.evaluation.metrics import classification


def test_classification_by_hand():
    scores = torch.tensor([[0.9, 0.1, 0], [0.8, 0.2, 0], [0.3, 0.7, 0], [0.4, 0.6, 0]])
    found = classification(scores, torch.tensor([0, 0, 0, 1]), "abc")
    assert found.pop("recall") == {"a": pytest.approx(2 / 3), "b": 1, "c": None}
    assert found == pytest.approx(
        {"accuracy": 0.75, "balanced_accuracy": 5 / 6, "auroc": 2 / 3, "majority_floor": 0.75}
    )


def test_the_frechet_distance_follows_its_definition():
    a, b = seeds.normal((50, 6), "a").double(), seeds.normal((70, 6), "b").double() * torch.arange(1, 7) + 1
    first, second = a.T.cov(), b.T.cov()
    expected = (a.mean(0) - b.mean(0)).square().sum() + (first + second).trace()
    assert frechet_distance(a, b) == pytest.approx(expected - 2 * scipy.linalg.sqrtm(first @ second).trace().real)


def test_a_collapsed_set_has_precision_and_no_recall():
    real = seeds.normal((200, 2), "real")
    collapsed = seeds.normal((200, 2), "made") / 100
    assert covered(collapsed, real) == 1 and covered(real, collapsed) < 0.05
