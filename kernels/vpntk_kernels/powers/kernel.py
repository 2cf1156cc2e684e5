"""Sums of powers along each row, in float64, in Triton. Long rows are cut into pieces, so that few rows fill a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.blocks import span
from vpntk_kernels.launch import launch

STEPS_PER_PIECE = 16


def pieces_of(length: int, tile: tiles.Tile) -> int:
    return -(-length // (STEPS_PER_PIECE * tile.n))


def power_sums(x: Tensor, fourth: bool = False) -> Tensor:
    """Σx² of each row as [1, n]; with `fourth`, Σx² and Σx⁴ as [2, n]. Neither can overflow or underflow."""
    n, d = x.shape
    tile = tiles.stream_tile(x, n, d)
    pieces = pieces_of(d, tile)
    out = x.new_empty(pieces, 1 + fourth, n, dtype=torch.float64)
    launch(_power_sums, tile.count(n) * pieces, tile, x, out, n, d, pieces, x.stride(0), ORDERS=1 + fourth)
    return out[0] if pieces == 1 else out.sum(0)


@triton.jit
def _power_sums(
    x: tl.tensor,
    out: tl.tensor,
    n: int,
    d: int,
    pieces: int,
    stride: int,
    ORDERS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0) // pieces, M)
    part = tl.program_id(0) % pieces
    seconds = tl.zeros((M, N), tl.float64)
    fourths = tl.zeros((M, N), tl.float64)
    for start in range(part * N, d, pieces * N):
        j = start + tl.arange(0, N)
        values = tl.load(x + rows[:, None] * stride + j[None, :], (rows < n)[:, None] & (j < d)[None, :], other=0.0)
        values = values.to(tl.float32).to(tl.float64)
        squares = values * values
        seconds += squares
        if ORDERS == 2:
            fourths += squares * squares
    out += part.to(tl.int64) * ORDERS * n + rows
    tl.store(out, tl.sum(seconds, 1), rows < n)
    if ORDERS == 2:
        tl.store(out + n, tl.sum(fourths, 1), rows < n)
