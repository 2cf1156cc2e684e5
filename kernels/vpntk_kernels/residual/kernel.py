"""The sum of clipped residual gradients, fused, in Triton. x is read twice, and widened to fp32 on the chip.

    _logits:        head·x and ‖x‖², in one pass over x
    _coefficients:  c = w·r / max(‖r‖·‖x‖, clip), in float64
    _accumulate:    Σ c·xᵀ

Where a product has too few tiles to fill a GPU, its sum is cut into pieces that are added in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import rounding, tiles
from vpntk_kernels.blocks import span
from vpntk_kernels.launch import launch

_SMALLEST_WEIGHT = tl.constexpr(rounding.SMALLEST_WEIGHT)
_LARGEST_SQUARE = tl.constexpr(rounding.LARGEST_NTK_SQUARE)
_SHRINK = tl.constexpr(rounding.SHRINK)


def sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> Tensor:
    (n, d), classes = x.shape, len(head)
    tile = tiles.product_tile(head, n, classes, d, "logits")
    parts = tiles.splits(x, tile.count(n, classes), d // tile.k, waves=4)
    logits, squares = head.new_empty(parts, n, classes), head.new_empty(parts, n, dtype=torch.float64)
    launch(_logits, parts * tile.count(n, classes), tile, x, head, logits, squares, n, d, classes, parts, x.stride(0))

    tile = tiles.stream_tile(x, n, classes, widest=triton.next_power_of_2(classes))
    scaled, used = head.new_empty(n, classes), labels.new_empty(n, dtype=torch.int8)
    launch(_coefficients, tile.count(n), tile, logits, squares, labels, weights, clip, scaled, used, n, classes, parts)

    tile = tiles.product_tile(head, classes, d, n, "residuals")
    splits = tiles.splits(x, tile.count(classes, d), n // tile.k, waves=4)
    out = head.new_empty(splits, classes, d)
    launch(_accumulate, splits * tile.count(classes, d), tile, x, scaled, used, out, n, d, classes, splits, x.stride(0))
    return out[0] if splits == 1 else out.sum(0)


@triton.jit
def _logits(
    x: tl.tensor,
    head: tl.tensor,
    logits: tl.tensor,
    squares: tl.tensor,
    n: int,
    d: int,
    classes: int,
    parts: int,
    stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    across = tl.cdiv(classes, N)
    class_tile = tl.program_id(0) % across
    part = tl.program_id(0) // across % parts
    rows, names = span(tl.program_id(0) // across // parts, M), span(class_tile, N)
    named = names < classes
    total = tl.zeros((M, N), tl.float32)
    square = tl.zeros((M, K), tl.float64)
    for start in range(part * K, d, parts * K):
        j = start + tl.arange(0, K)
        values = tl.load(x + rows[:, None] * stride + j[None, :], (rows < n)[:, None] & (j < d)[None, :], other=0.0)
        matrix = tl.load(head + names[None, :] * d + j[:, None], named[None, :] & (j < d)[:, None], other=0.0)
        total = tl.dot(values.to(tl.float32), matrix, total, input_precision="ieee")
        if class_tile == 0:
            wide = values.to(tl.float32).to(tl.float64)
            square += wide * wide
    at = part.to(tl.int64) * n + rows
    tl.store(logits + at[:, None] * classes + names[None, :], total, (rows < n)[:, None] & named[None, :])
    tl.store(squares + at, tl.sum(square, 1), (rows < n) & (class_tile == 0))


@triton.jit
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
    parts: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows, names = span(tl.program_id(0), M), tl.arange(0, N)[None, :]
    ok = rows < n
    inside = ok[:, None] & (names < classes)
    values = tl.zeros((M, N), tl.float32)
    x_square = tl.zeros((M,), tl.float64)
    at = rows
    for _ in range(parts):
        values += tl.load(logits + at[:, None] * classes + names, inside, other=0.0)
        x_square += tl.load(squares + at, ok, other=0.0)
        at += n
    values = tl.where(names < classes, values, -float("inf"))
    powers = tl.exp(values - tl.max(values, 1)[:, None])

    label, weight = tl.load(labels + rows, ok, other=0), tl.load(weights + rows, ok, other=0.0)
    own = label[:, None] == names
    others = tl.where(own, 0.0, powers / tl.sum(powers, 1)[:, None]).to(tl.float64)
    residuals = tl.where(own, -tl.sum(others, 1)[:, None], others)
    norm = tl.sqrt(tl.sum(residuals * residuals, 1) * x_square)
    usable = (x_square <= _LARGEST_SQUARE) & (norm <= _LARGEST_SQUARE)
    usable &= (weight >= _SMALLEST_WEIGHT) & (label >= 0) & (label < classes)
    scale = weight.to(tl.float64) * _SHRINK / tl.maximum(norm, tl.load(clip))
    tl.store(scaled + rows[:, None] * classes + names, residuals * scale[:, None], inside)
    tl.store(used + rows, usable.to(tl.int8), ok)


@triton.jit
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
    down, across = tl.cdiv(classes, M), tl.cdiv(d, N)
    names, j = span(tl.program_id(0) % down, M), span(tl.program_id(0) // down % across, N)
    split = tl.program_id(0) // down // across
    named = names < classes
    total = tl.zeros((M, N), tl.float32)
    for first in range(split * K, n, splits * K):
        rows = first + tl.arange(0, K).to(tl.int64)
        # A row that adds nothing is never read, so no product multiplies its NaN by zero.
        ok = tl.load(used + rows, rows < n, other=0) != 0
        c = tl.load(scaled + rows[None, :] * classes + names[:, None], ok[None, :] & named[:, None], other=0.0)
        values = tl.load(x + rows[:, None] * stride + j[None, :], ok[:, None] & (j < d)[None, :], other=0.0)
        total = tl.dot(c, values.to(tl.float32), total, input_precision="ieee")
    at = (split.to(tl.int64) * classes + names)[:, None] * d + j[None, :]
    tl.store(out + at, total, named[:, None] & (j < d)[None, :])
