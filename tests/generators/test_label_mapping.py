from types import SimpleNamespace

import pytest
import torch

from vpntk_dist.common.errors import UserError
from vpntk_dist.generators import map_labels


def test_mapping_is_injective_and_pinned_by_the_seed():
    generator = SimpleNamespace(has_release_classes=False, classes=10)
    assert map_labels(generator, 10, seed=0).tolist() == [2, 8, 4, 9, 1, 6, 7, 3, 0, 5]
    assert map_labels(generator, 3, seed=0).tolist() == [2, 8, 4]
    other = map_labels(generator, 10, seed=-1)
    assert other.dtype == torch.int64
    assert sorted(other.tolist()) == list(range(10)) and other[:3].tolist() != [2, 8, 4]


def test_an_unconditional_generator_serves_any_number_of_classes():
    assert map_labels(SimpleNamespace(has_release_classes=False, classes=None), 2000, seed=0).tolist() == [0] * 2000


def test_too_many_classes(load):
    with pytest.raises(UserError, match=r"1001 classes .* only 1000.*Choose a --generator"):
        map_labels(load("procedural"), 1001, seed=0)
