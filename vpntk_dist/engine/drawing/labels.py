"""How many samples each class gets, and the order in which they are drawn."""

import torch
from torch import Tensor

from vpntk_dist.common import seeds

#: A joint prompt matches the mean of each class in a block, and a mean of a few rows would distort them.
CLASS_RUN = 40
#: With fewer samples, a class is hardly learnt. A small set gives each class half of an even share instead.
CLASS_FLOOR = 40


def class_sizes(proportions: Tensor, count: int) -> Tensor:
    """Sizes in these proportions, with rare classes raised to a floor. A class of proportion 0 gets none."""
    wanted = proportions > 0
    floor = min(CLASS_FLOOR, count // (2 * int(wanted.sum())))
    sizes = _divided(proportions, count)
    raised = torch.zeros_like(wanted)
    while (short := wanted & (sizes < floor)).any():
        raised |= short
        sizes = torch.where(raised, floor, _divided(proportions * ~raised, count - floor * int(raised.sum())))
    return sizes


def spread_labels(proportions: Tensor, count: int, *key: object) -> Tensor:
    """The labels of `class_sizes`, shuffled."""
    return torch.repeat_interleave(class_sizes(proportions, count))[shuffled(count, "labels", *key)]


def labels_in_runs(proportions: Tensor, count: int) -> Tensor:
    """The same labels in runs of one class, of up to `CLASS_RUN`. Each class's runs come at even spaces."""
    sizes = class_sizes(proportions, count)
    places = []
    for size in filter(None, sizes.tolist()):
        runs = -(-size // CLASS_RUN)
        places.append(((torch.arange(size) * runs // size).double() + 0.5) / runs)
    return torch.repeat_interleave(sizes)[torch.cat(places).argsort(stable=True)]


def shuffled(count: int, *key: object) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seeds.derive(*key)))


def _divided(proportions: Tensor, count: int) -> Tensor:
    """Every class with a proportion gets one sample first, if the count allows."""
    wanted = proportions > 0
    least = wanted.long() * (count >= wanted.sum())
    edges = (proportions.cumsum(0) / proportions.sum() * (count - least.sum())).round().long()
    return edges.diff(prepend=edges.new_zeros(1)) + least
