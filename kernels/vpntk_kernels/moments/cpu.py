"""The twin's forward pass for long rows on a CPU.

A chunk of rows is read from memory once, and everything else finds it in cache. The ratios go into the rows'
coefficients, so that each order is one product with a vector. This is in NumPy, whose small calls cost less.
"""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from vpntk_kernels.powers.cpu import power_sums
from vpntk_kernels.rounding import LARGEST_NORM, SHRINK, SMALLEST_NORM, SMALLEST_WEIGHT

#: Few enough for a cache, and for BLAS not to start threads of its own.
CHUNK_ELEMENTS = 7 * 2**16


def forward(x: Tensor, labels: Tensor, weights: Tensor, classes: int, orders: int) -> tuple[Tensor, ...]:
    """The sums, and what the gradient needs: `ratios`, `normalised` and `scale`."""
    (n, d), values, y, w = x.shape, x.detach().float().numpy(), labels.numpy(), weights.numpy()
    wanted = (w >= SMALLEST_WEIGHT) & (y >= 0) & (y < classes)
    scale = np.where(wanted, w * np.float64(SHRINK / math.sqrt(orders)), 0).astype(np.float32)
    norms = np.ones((orders, n))

    @np.errstate(all="ignore")
    def chunk_sums(rows: np.ndarray) -> list[tuple[int, list[np.ndarray]]]:
        chosen = values[rows]
        powers = [chosen] if orders == 1 else [chosen, np.square(chosen)]
        sums, extreme = power_sums(*powers)
        norms[:, rows] = own = np.sqrt(np.maximum(sums, 1) if orders == 1 else [sums[0], np.sqrt(sums[1])])
        ratios = 1 / own
        # These rows' ratios could overflow or underflow in a coefficient, so they are applied to the rows.
        for row in extreme:
            usable = own[:, row].min() >= SMALLEST_NORM and own[:, row].max() <= LARGEST_NORM
            for k in reversed(range(orders)):
                powers[k][row] = (chosen[row] * ratios[k, row]) ** (k + 1) if usable else 0
            ratios[:, row] = 1
            scale[rows[row]] *= usable
        ratios[1:] **= 2
        factors = (ratios * scale[rows]).astype(np.float32)
        totals, start = [], 0
        for label, members in itertools.groupby(y[rows].tolist()):
            at = slice(start, start := start + len(list(members)))
            totals.append((label, [factors[k, at] @ powers[k][at] for k in range(orders)]))
        return totals

    (order,), step = wanted.nonzero(), max(1, CHUNK_ELEMENTS // d)
    order = order[y[order].argsort(kind="stable")]
    chunks = [order[start : start + step] for start in range(0, len(order), step)]
    out, threads = np.zeros((classes, orders, d), np.float32), min(torch.get_num_threads(), len(chunks))
    with ThreadPoolExecutor(max(1, threads)) as pool:
        for label, totals in itertools.chain.from_iterable((pool.map if threads > 1 else map)(chunk_sums, chunks)):
            for k, total in enumerate(totals):
                out[label, k] += total
    terms = 1 / np.where(scale > 0, norms, np.inf), norms[0] > (1 if orders == 1 else 0), scale
    return torch.from_numpy(out.reshape(classes, -1)), *(torch.from_numpy(t.astype(np.float32)) for t in terms)
