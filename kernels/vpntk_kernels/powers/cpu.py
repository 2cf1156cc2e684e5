"""Upper bounds on the sums of powers along long rows, on a CPU, where float64 would take several times as long."""

import numpy as np
from torch import Tensor

#: This many squares at a time are added in fp32.
BLOCK = 128
# A square is rounded once, a fourth power three times, and a block's sum once for each term after the first.
ALLOWANCE = 1 + (BLOCK + 3) * 2.0**-24
_ONES = np.ones(BLOCK, np.float32)
# With Σx² between the inverse of this and this, no fourth power overflows, and those that underflow do not matter.
ORDINARY = 2.0**30


def suits(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.shape[1] >= 2 * BLOCK


@np.errstate(all="ignore")
def power_sums(x: np.ndarray, squares: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Σx² of each fp32 row as float64 [1, n]; given x² as `squares`, Σx² and Σx⁴ as [2, n]. Each is 8e-6 too large.

    Also the indices of the rows that are not ordinary. Their sums are taken in float64 throughout.
    """
    (n, d), orders = x.shape, 1 if squares is None else 2
    whole = d // BLOCK * BLOCK
    blocks = (x if squares is None else squares)[:, :whole].reshape(n, -1, BLOCK)
    parts = np.empty((orders, *blocks.shape[:2]), np.float32)
    np.vecdot(blocks, blocks, out=parts[-1])
    if squares is not None:
        np.matmul(blocks, _ONES, out=parts[0])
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
