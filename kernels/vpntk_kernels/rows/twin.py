"""Rows' norms, and rows grouped by class, in PyTorch. Unlike the kernel, this reads the class sizes on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

#: This many squares at a time are added in fp32.
RUN = 128
# A square is rounded once, a fourth power three times, and a run's sum once for each term after the first.
ALLOWANCE = 1 + (RUN + 3) * 2.0**-24
_ONES = np.ones(RUN, np.float32)
# With Σx² between the inverse of this and this, no fourth power overflows, and those that underflow do not matter.
ORDINARY = 2.0**30
CPU_CHUNK_ELEMENTS = 2**19
GPU_CHUNK_ELEMENTS = 2**26


def long_on_cpu(x: Tensor) -> bool:
    """Whether `power_bounds` is worth it: float64 would take several times as long."""
    return x.device.type == "cpu" and x.shape[1] >= 2 * RUN


@np.errstate(all="ignore")
def power_bounds(x: np.ndarray, squares: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Σx² of each fp32 row as float64 [1, n]; given x² as `squares`, Σx² and Σx⁴ as [2, n]. Each is 8e-6 too large.

    Also the indices of the rows that are not ordinary. Their sums are taken in float64 throughout.
    """
    n, d = x.shape
    orders = 1 if squares is None else 2
    whole = d // RUN * RUN
    runs = (x if squares is None else squares)[:, :whole].reshape(n, -1, RUN)
    parts = np.empty((orders, *runs.shape[:2]), np.float32)
    np.vecdot(runs, runs, out=parts[-1])
    if squares is not None:
        np.matmul(runs, _ONES, out=parts[0])
    sums = parts.astype(np.float64).sum(2) * ALLOWANCE
    if whole < d:
        sums += _exact(x[:, whole:], orders)
    (extreme,) = (~((sums[0] >= 1 / ORDINARY) & (sums[0] <= ORDINARY))).nonzero()
    if len(extreme):
        sums[:, extreme] = _exact(x[extreme], orders)
    return sums, extreme


def _exact(x: np.ndarray, orders: int) -> np.ndarray:
    squares = np.square(x, dtype=np.float64)
    return np.array([squares.sum(1), np.vecdot(squares, squares)][:orders])


def power_sums(x: Tensor, fourth: bool = False) -> Tensor:
    """Σx² of each row as [1, n]; with `fourth`, Σx² and Σx⁴ as [2, n]. Neither can overflow or underflow."""
    out = x.new_empty(1 + fourth, len(x), dtype=torch.float64)
    step = rows_per_chunk(x)
    for rows, sums in zip(x.split(step), out.split(step, 1), strict=True):
        powers = rows.double()
        for total in sums:
            torch.sum(powers.mul_(powers), 1, out=total)
    return out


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
    return max(1, (CPU_CHUNK_ELEMENTS if x.device.type == "cpu" else GPU_CHUNK_ELEMENTS) // x.shape[1])
