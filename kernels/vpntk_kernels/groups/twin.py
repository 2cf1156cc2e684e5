"""Rows grouped by class, in PyTorch. Unlike its Triton counterpart, this reads the class sizes on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    classes: int
    members: dict[int, Tensor]  # the rows of each class that has any, in their original order


def group(labels: Tensor, scale: Tensor, classes: int) -> Groups:
    """Group the rows whose scale is positive. The others are in no group, so no product ever reads them."""
    rows = (scale > 0).nonzero()[:, 0]
    keys, order = labels[rows].sort(stable=True)
    present, counts = torch.unique_consecutive(keys, return_counts=True)
    members = rows[order].split(counts.tolist()) if len(rows) else ()
    return Groups(classes, dict(zip(present.tolist(), members, strict=True)))


def rows_per_chunk(x: Tensor) -> int:
    """How many rows to work on at once: on a CPU, few enough for the temporaries to stay in cache."""
    return max(1, (2**19 if x.device.type == "cpu" else 2**26) // x.shape[1])
