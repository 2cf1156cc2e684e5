"""Sums of powers along each row, in float64, in PyTorch."""

import torch
from torch import Tensor

from vpntk_kernels.groups.twin import rows_per_chunk


def power_sums(x: Tensor, fourth: bool = False) -> Tensor:
    """Σx² of each row as [1, n]; with `fourth`, Σx² and Σx⁴ as [2, n]. Neither can overflow or underflow."""
    out = x.new_empty(1 + fourth, len(x), dtype=torch.float64)
    step = rows_per_chunk(x)
    for rows, sums in zip(x.split(step), out.split(step, 1), strict=True):
        powers = rows.double()
        for total in sums:
            torch.sum(powers.mul_(powers), 1, out=total)
    return out
