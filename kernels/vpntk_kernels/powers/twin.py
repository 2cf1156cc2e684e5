"""Sums of powers along each row, in float64, in PyTorch."""

import torch
from torch import Tensor

from vpntk_kernels.groups.twin import rows_per_chunk

#: `bounded_power_sums` adds this many squares at a time in fp32.
BLOCK = 128
# A rounding for each square of a block, three to take its root and square it, and two for a fourth power's squares.
ALLOWANCE = 1 + (BLOCK + 6) * 2.0**-24
# With Σx² between the inverse of this and this, no fourth power overflows, and those that underflow do not matter.
ORDINARY = 2.0**30


def power_sums(x: Tensor, fourth: bool = False) -> Tensor:
    """Σx² of each row as [1, n]; with `fourth`, Σx² and Σx⁴ as [2, n]. Neither can overflow or underflow."""
    out = x.new_empty(1 + fourth, len(x), dtype=torch.float64)
    step = rows_per_chunk(x)
    for rows, sums in zip(x.split(step), out.split(step, 1), strict=True):
        powers = rows.double()
        for total in sums:
            torch.sum(powers.mul_(powers), 1, out=total)
    return out


def bounded_power_sums(x: Tensor, squares: Tensor | None = None) -> Tensor:
    """Like `power_sums` for fp32 `x`, but faster for long rows on a CPU: each sum is about 8e-6 too large, never small.

    Given x² as `squares`, it gives Σx⁴ as well.
    """
    if x.device.type != "cpu" or x.shape[1] < 4 * BLOCK:
        return power_sums(x, fourth=squares is not None)
    whole = x.shape[1] // BLOCK * BLOCK
    blocks = (x if squares is None else squares)[:, :whole].unflatten(1, (-1, BLOCK))
    sums = torch.linalg.vector_norm(blocks, dim=2).square_()
    sums = sums[None] if squares is None else torch.stack([blocks.sum(2), sums])
    out = sums.sum(2, dtype=torch.float64).mul_(ALLOWANCE)
    if whole < x.shape[1]:
        out += power_sums(x[:, whole:], fourth=squares is not None)
    if not within(out[0], ORDINARY):
        extreme = out[0].clamp(1 / ORDINARY, ORDINARY) != out[0]
        out[:, extreme] = power_sums(x[extreme], fourth=squares is not None)
    return out


def within(values: Tensor, limit: float) -> bool:
    """Whether all lie between 1 / limit and limit. NaN does not."""
    least, most = values.aminmax()
    return 1 / limit <= least.item() and most.item() <= limit
