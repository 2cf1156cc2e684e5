"""A layer's statistics in Triton. The map is read once forward and once backward, in its own dtype.

A program takes a piece of one image's positions, with all of their channels, so it can standardise them. Forward it
leaves the piece's means and its squares about them, which a second kernel merges in order. How an image is cut depends
on its shape alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, float32

from vpntk_kernels import rounding, tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.layers import twin
from vpntk_kernels.rows.kernel import STEPS_PER_PIECE

#: With fewer positions, a piece's results would weigh too much beside the piece itself.
LEAST_PIECE = 64
_EPS = tl.constexpr(twin.EPS)
_SHRINK = tl.constexpr(rounding.SHRINK)


class Sizes(NamedTuple):
    positions: int
    channels: int
    #: The positions in a piece.
    length: int
    image_stride: int
    stride: int


def forward(tokens: Tensor, standardise: bool, least_variance: float) -> tuple[Tensor, Tensor]:
    """`tokens` [n, positions, c] give the rows, and the statistics [n, 2c] that they are scaled from."""
    n, _, channels = tokens.shape
    tile, pieces, sizes = cut(tokens)
    parts = tokens.new_empty(n, pieces, 2, channels, dtype=float32)
    launch(_pieces, n * pieces, tile, tokens, parts, *sizes, STANDARDISE=standardise)
    rows = parts.new_empty(n, 2 * channels)
    statistics = parts.new_empty(n, 2 * channels)
    launch(_merge, n, tile, parts, rows, statistics, sizes.positions, channels, sizes.length, least_variance)
    return rows, statistics


def gradient(grad: Tensor, tokens: Tensor, statistics: Tensor, standardise: bool) -> Tensor:
    """The gradient with respect to `tokens`, from that of the rows."""
    tile, pieces, sizes = cut(tokens)
    out = tokens.new_empty(tokens.shape)
    launch(
        _statistics_gradient, len(out) * pieces, tile, tokens, grad, statistics, out, *sizes, STANDARDISE=standardise
    )
    return out


def cut(tokens: Tensor) -> tuple[tiles.Tile, int, Sizes]:
    """The tile, the pieces in an image, and what the kernels are told."""
    _, positions, channels = tokens.shape
    tile = tiles.stream_tile(tokens, positions, channels, widest=tiles.MOST_SIDE)
    length = max(LEAST_PIECE, STEPS_PER_PIECE * tile.m)
    return tile, triton.cdiv(positions, length), Sizes(positions, channels, length, tokens.stride(0), tokens.stride(1))


@triton.jit
def piece(positions: int, length: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's image, and where its positions start and stop."""
    pieces = tl.cdiv(positions, length)
    start = tl.program_id(0) % pieces * length
    return (tl.program_id(0) // pieces).to(tl.int64), start, tl.minimum(start + length, positions)


@triton.jit
def through_standardising(pull: tl.tensor, values: tl.tensor, ratio: tl.tensor, channels: int) -> tl.tensor:
    """From the gradient of the standardised `values` to that of the map. Both are zero past the last channel."""
    common = tl.sum(pull, 1, keep_dims=True) + values * tl.sum(pull * values, 1, keep_dims=True)
    return ratio * (pull - common / channels)


@triton.jit
def values_at(
    at: tl.tensor, inside: tl.tensor, channels: int, STANDARDISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor | float]:
    """Positions by channels in fp32, zero outside, and the factor by which each position was scaled."""
    values = tl.load(at, inside, other=0.0).to(tl.float32)
    if STANDARDISE:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / channels, 0.0)
        ratio = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / channels + _EPS)
    else:
        ratio = 1.0
    return values * ratio, ratio


@triton.jit
def _pieces(
    tokens: tl.tensor,
    parts: tl.tensor,
    positions: int,
    channels: int,
    length: int,
    image_stride: int,
    stride: int,
    STANDARDISE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    image, start, stop = piece(positions, length)
    count = stop - start
    j = tl.arange(0, N)[None, :]
    tokens += image * image_stride + start.to(tl.int64) * stride + j
    # Sums are taken about the piece's first position, so that a large mean does not cancel a small variance.
    origin, _ = values_at(tokens, j < channels, channels, STANDARDISE)
    sums = tl.zeros((M, N), tl.float32)
    squares = tl.zeros((M, N), tl.float32)
    for first in range(0, count, M):
        i = first + tl.arange(0, M).to(tl.int64)[:, None]
        inside = (i < count) & (j < channels)
        values, _ratio = values_at(tokens + i * stride, inside, channels, STANDARDISE)
        departures = tl.where(inside, values - origin, 0.0)
        sums += departures
        squares += departures * departures
    total = tl.sum(sums, 0, keep_dims=True)
    parts += tl.program_id(0).to(tl.int64) * 2 * channels + j
    tl.store(parts, origin + total / count, j < channels)
    tl.store(parts + channels, tl.sum(squares, 0, keep_dims=True) - total * total / count, j < channels)


@triton.jit
def _merge(
    parts: tl.tensor,
    rows: tl.tensor,
    statistics: tl.tensor,
    positions: int,
    channels: int,
    length: int,
    least_variance: float,
    N: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    j = tl.arange(0, N)
    ok = j < channels
    parts += image * tl.cdiv(positions, length) * 2 * channels + j
    means = tl.zeros((N,), tl.float32)
    squares = tl.zeros((N,), tl.float32)
    for start in range(0, positions, length):
        count = tl.minimum(length, positions - start)
        share = count / (start + count)
        step = tl.load(parts, ok, other=0.0) - means
        means += step * share
        squares += tl.load(parts + channels, ok, other=0.0) + step * (step * share * start)
        parts += 2 * channels
    # This lets NaN through, as a maximum need not.
    variances = tl.where(squares < 0, 0.0, squares / positions)
    deviations = tl.where(ok, tl.sqrt(variances + least_variance), 0.0)
    wide_means = means.to(tl.float64)
    wide_deviations = deviations.to(tl.float64)
    norm = tl.sqrt(tl.sum(wide_means * wide_means + wide_deviations * wide_deviations, 0))
    # The difference is NaN if the norm is infinite, and otherwise zero.
    scale = _SHRINK / norm + (norm - norm)
    at = image * 2 * channels + j
    tl.store(statistics + at, means, ok)
    tl.store(statistics + at + channels, deviations, ok)
    tl.store(rows + at, (wide_means * scale).to(tl.float32), ok)
    tl.store(rows + at + channels, (wide_deviations * scale).to(tl.float32), ok)


@triton.jit
def _statistics_gradient(
    tokens: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    out: tl.tensor,
    positions: int,
    channels: int,
    length: int,
    image_stride: int,
    stride: int,
    STANDARDISE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    image, start, stop = piece(positions, length)
    j = tl.arange(0, N)[None, :]
    ok = j < channels
    at = image * 2 * channels + j
    means = tl.load(statistics + at, ok, other=0.0)
    deviations = tl.load(statistics + at + channels, ok, other=0.0)
    level = tl.load(grad + at, ok, other=0.0)
    spread = tl.load(grad + at + channels, ok, other=0.0)
    square = tl.sum(means * means + deviations * deviations, 1, keep_dims=True)
    along = tl.sum(means * level + deviations * spread, 1, keep_dims=True) / square
    scale = tl.rsqrt(square) / positions
    level = (level - means * along) * scale
    slope = tl.where(ok, (spread / deviations - along) * scale, 0.0)
    for first in range(start, stop, M):
        i = first + tl.arange(0, M).to(tl.int64)[:, None]
        inside = (i < stop) & ok
        values, ratio = values_at(tokens + image * image_stride + i * stride + j, inside, channels, STANDARDISE)
        pull = level + slope * (values - means)
        if STANDARDISE:
            pull = through_standardising(pull, values, ratio, channels)
        tl.store(out + (image * positions + i) * channels + j, pull, inside)
