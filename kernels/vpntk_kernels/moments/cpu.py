"""The twin's forward pass for long rows on a CPU.

A chunk of rows is read from memory once, and everything else finds it in cache. The ratios go into the rows'
coefficients, so that each order is one product with a vector. This is in NumPy, whose small calls cost less.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vpntk_kernels.rounding import LARGEST_NORM, SHRINK, SMALLEST_NORM, SMALLEST_WEIGHT
from vpntk_kernels.rows.twin import power_bounds

#: Few enough for a cache, and for BLAS not to start threads of its own.
CHUNK_ELEMENTS = 7 * 2**16

Result = TypeVar("Result")


def forward(x: Tensor, labels: Tensor, weights: Tensor, classes: int, orders: int) -> tuple[Tensor, ...]:
    """The sums. If `x` needs a gradient, also what that needs: `ratios`, `normalised` and `scale`."""
    n, d = x.shape
    values = x.detach().float().contiguous().numpy()
    y = labels.numpy()
    w = weights.numpy()
    (order,) = ((w >= SMALLEST_WEIGHT) & (y >= 0) & (y < classes)).nonzero()
    order = order[y[order].argsort(kind="stable")]
    # From here on, rows are in that order.
    keys = y[order].tolist()
    scale = w[order] * np.float64(SHRINK / math.sqrt(orders))
    norms = np.empty((orders, len(order)))
    step = max(1, CHUNK_ELEMENTS // d)
    scratch = threading.local()

    @np.errstate(all="ignore")
    def chunk_sums(first: int) -> list[tuple[int, np.ndarray]]:
        if not hasattr(scratch, "powers"):
            scratch.powers = np.empty((orders, min(n, step), d), np.float32)
        at = slice(first, first + step)
        powers = scratch.powers[:, : len(order) - first]
        rows = values.take(order[at], 0, out=powers[0], mode="clip")
        sums, extreme = power_bounds(rows, np.square(rows, out=powers[1]) if orders == 2 else None)
        # Each order is divided by its own norm: ‖x‖, and ‖x²‖.
        own = np.sqrt(np.maximum(sums, 1) if orders == 1 else sums, out=norms[:, at])
        factors = scale[at] / own
        # These rows' factors could overflow or underflow in fp32, so the rows are divided instead.
        for row in extreme:
            wide = rows[row].astype(np.float64)
            if all(SMALLEST_NORM <= norm ** (1 / k) <= LARGEST_NORM for k, norm in enumerate(own[:, row], 1)):
                powers[:, row] = [wide**k / norm for k, norm in enumerate(own[:, row], 1)]
            else:
                powers[:, row] = scale[first + row] = 0
            factors[:, row] = scale[first + row]
        factors = factors.astype(np.float32)[:, None]
        totals = []
        start = 0
        for label, members in itertools.groupby(keys[at]):
            part = slice(start, start := start + len(list(members)))
            totals.append((label, factors[:, :, part] @ powers[:, part]))
        return totals

    out = np.zeros((classes, orders, 1, d), np.float32)
    firsts = range(0, len(order), step)
    for totals in _in_order(chunk_sums, firsts):
        for label, total in totals:
            out[label] += total
    sums = torch.from_numpy(out.reshape(classes, -1))
    if not x.requires_grad:
        return (sums,)
    terms = np.zeros((orders + 2, n), np.float32)
    used = scale > 0
    ratios = [norm[used] ** (-1 / k) for k, norm in enumerate(norms, 1)]
    terms[:, order[used]] = [*ratios, norms[0, used] > (1 if orders == 1 else 0), scale[used]]
    *_, normalised, row_scales = terms
    return sums, *map(torch.from_numpy, (terms[:orders], normalised, row_scales))


def _in_order(work: Callable[[int], Result], items: range) -> Iterator[Result]:
    """The work's results, from as many threads as PyTorch may use."""
    threads = min(torch.get_num_threads(), len(items))
    if threads < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items)
