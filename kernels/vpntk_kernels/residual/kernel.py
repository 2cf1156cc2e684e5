"""The sum of clipped residual gradients, fused, in Triton. x is read twice, and widened to fp32 on the chip.

    _logits:        head·x and ‖x‖², in one pass over x
    _coefficients:  c = w·r / max(‖r‖·‖x‖, clip), in float64
    _accumulate:    Σ c·xᵀ, in fp32 within a block of rows and in float64 across blocks

No tile and no compiled code depends on the number of rows. To fill a GPU, the blocks are dealt out to several programs,
whose sums are added in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import rounding, tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.rounding import BLOCK_ROWS
from vpntk_kernels.rows.kernel import span

#: The most logits that are held at once. With their coefficients they take 2 GiB.
MOST_LOGITS = 2**28

_BLOCK_ROWS = tl.constexpr(BLOCK_ROWS)
_SMALLEST_WEIGHT = tl.constexpr(rounding.SMALLEST_WEIGHT)
_LARGEST_SQUARE = tl.constexpr(rounding.LARGEST_NTK_SQUARE)
_SHRINK = tl.constexpr(rounding.SHRINK)


def sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> Tensor:
    """float64 [classes, d]."""
    step = BLOCK_ROWS * max(1, MOST_LOGITS // (BLOCK_ROWS * len(head)))
    chunks = zip(x.split(step), labels.split(step), weights.split(step), strict=True)
    return functools.reduce(torch.add, (_chunk_sums(*chunk, head, clip) for chunk in chunks))


def _chunk_sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> Tensor:
    n, d = x.shape
    classes = len(head)
    tile = tiles.product_tile(head, BLOCK_ROWS, classes, d, "logits")
    logits = head.new_empty(n, classes)
    squares = head.new_empty(n, dtype=torch.float64)
    launch(_logits, tile.count(n, classes), tile, x, head, logits, squares, n, d, classes, x.stride(0))

    tile = tiles.stream_tile(x, BLOCK_ROWS, classes, widest=triton.next_power_of_2(classes))
    scaled = head.new_empty(n, classes)
    used = labels.new_empty(n, dtype=torch.int8)
    launch(_coefficients, tile.count(n), tile, logits, squares, labels, weights, clip, scaled, used, n, classes)

    tile = tiles.product_tile(head, classes, d, BLOCK_ROWS, "residuals")
    splits = tiles.splits(x, tile.count(classes, d), triton.cdiv(n, BLOCK_ROWS), waves=4, least=1)
    out = head.new_empty(splits, classes, d, dtype=torch.float64)
    launch(_accumulate, splits * tile.count(classes, d), tile, x, scaled, used, out, n, d, classes, splits, x.stride(0))
    return out.sum(0)


@triton.jit(do_not_specialize=["n"])
def _logits(
    x: tl.tensor,
    head: tl.tensor,
    logits: tl.tensor,
    squares: tl.tensor,
    n: int,
    d: int,
    classes: int,
    stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    across = tl.cdiv(classes, N)
    class_tile = tl.program_id(0) % across
    rows = span(tl.program_id(0) // across, M)
    names = span(class_tile, N)
    named = names < classes
    total = tl.zeros((M, N), tl.float32)
    square = tl.zeros((M, K), tl.float64)
    for start in range(0, d, K):
        j = start + tl.arange(0, K)
        values = tl.load(x + rows[:, None] * stride + j[None, :], (rows < n)[:, None] & (j < d)[None, :], other=0.0)
        matrix = tl.load(head + names[None, :] * d + j[:, None], named[None, :] & (j < d)[:, None], other=0.0)
        total = tl.dot(values.to(tl.float32), matrix, total, input_precision="ieee")
        if class_tile == 0:
            wide = values.to(tl.float32).to(tl.float64)
            square += wide * wide
    tl.store(logits + rows[:, None] * classes + names[None, :], total, (rows < n)[:, None] & named[None, :])
    tl.store(squares + rows, tl.sum(square, 1), (rows < n) & (class_tile == 0))


@triton.jit(do_not_specialize=["n"])
def _coefficients(
    logits: tl.tensor,
    squares: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    clip: tl.tensor,
    scaled: tl.tensor,
    used: tl.tensor,
    n: int,
    classes: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), M)
    names = tl.arange(0, N)[None, :]
    ok = rows < n
    inside = ok[:, None] & (names < classes)
    x_square = tl.load(squares + rows, ok, other=0.0)
    values = tl.load(logits + rows[:, None] * classes + names, inside, other=0.0)
    values = tl.where(names < classes, values, -float("inf"))
    powers = tl.exp(values - tl.max(values, 1)[:, None])

    label = tl.load(labels + rows, ok, other=0)
    weight = tl.load(weights + rows, ok, other=0.0)
    own = label[:, None] == names
    others = tl.where(own, 0.0, powers / tl.sum(powers, 1)[:, None]).to(tl.float64)
    residuals = tl.where(own, -tl.sum(others, 1)[:, None], others)
    norm = tl.sqrt(tl.sum(residuals * residuals, 1) * x_square)
    usable = (x_square <= _LARGEST_SQUARE) & (norm <= _LARGEST_SQUARE)
    usable &= (weight >= _SMALLEST_WEIGHT) & (label >= 0) & (label < classes)
    scale = weight.to(tl.float64) * _SHRINK / tl.maximum(norm, tl.load(clip))
    tl.store(scaled + rows[:, None] * classes + names, residuals * scale[:, None], inside)
    tl.store(used + rows, usable.to(tl.int8), ok)


@triton.jit(do_not_specialize=["n", "splits"])
def _accumulate(
    x: tl.tensor,
    scaled: tl.tensor,
    used: tl.tensor,
    out: tl.tensor,
    n: int,
    d: int,
    classes: int,
    splits: int,
    stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Neighbouring programs take the same part of x for different classes, so x is read from memory once.
    down = tl.cdiv(classes, M)
    across = tl.cdiv(d, N)
    names = span(tl.program_id(0) % down, M)
    j = span(tl.program_id(0) // down % across, N)
    split = tl.program_id(0) // down // across
    named = names < classes
    total = tl.zeros((M, N), tl.float64)
    for block in range(split * _BLOCK_ROWS, n, splits * _BLOCK_ROWS):
        partial = tl.zeros((M, N), tl.float32)
        for first in range(block, tl.minimum(block + _BLOCK_ROWS, n), K):
            rows = first + tl.arange(0, K).to(tl.int64)
            # A row that adds nothing is never read, so no product multiplies its NaN by zero.
            ok = tl.load(used + rows, rows < n, other=0) != 0
            c = tl.load(scaled + rows[None, :] * classes + names[:, None], ok[None, :] & named[:, None], other=0.0)
            values = tl.load(x + rows[:, None] * stride + j[None, :], ok[:, None] & (j < d)[None, :], other=0.0)
            partial = tl.dot(c, values.to(tl.float32), partial, input_precision="ieee")
        total += partial.to(tl.float64)
    at = (split.to(tl.int64) * classes + names)[:, None] * d + j[None, :]
    tl.store(out + at, total, named[:, None] & (j < d)[None, :])
