"""Rows grouped by class, in PyTorch. Unlike its Triton counterpart, this reads the class sizes on the host."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    classes: int
    order: Tensor  # the grouped rows, class by class, and in their original order within a class
    bounds: Tensor  # [classes + 1]: class c is order[bounds[c] : bounds[c + 1]]

    @cached_property
    def members(self) -> dict[int, Tensor]:
        """The rows of each class that has any."""
        spans = enumerate(itertools.pairwise(self.bounds.tolist()))
        return {label: self.order[start:stop] for label, (start, stop) in spans if start < stop}


def group(labels: Tensor, scale: Tensor, classes: int) -> Groups:
    """Group the rows whose scale is positive. The others are in no group, so no product ever reads them."""
    keys, order = torch.where(scale > 0, labels, classes).sort(stable=True)
    bounds = torch.searchsorted(keys, torch.arange(classes + 1, device=keys.device))
    return Groups(classes, order[: int(bounds[-1])], bounds)


def rows_per_chunk(x: Tensor) -> int:
    """How many rows to work on at once: on a CPU, few enough for the temporaries to stay in cache."""
    return max(1, (2**19 if x.device.type == "cpu" else 2**26) // x.shape[1])
