"""What sets each position of a map apart from the rest of its image, in Triton.

    row = (z − mean(z)) / N,    N² = positions·Σ deviation²,    with z the map standardised at each position

The means and deviations come from the kernels of the statistics. For a row's gradient G, that of z is
(G − mean(G) − row·⟨row, G⟩) / N. A row has its positions adjacent, and a map its channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from vpntk_kernels.launch import launch
from vpntk_kernels.layers import kernel, twin
from vpntk_kernels.layers.kernel import cut, piece, through_standardising, values_at


class Positions(torch.autograd.Function):
    """`tokens` [n, positions, c] give rows [n, c, positions]."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        n, positions, channels = tokens.shape
        tile, pieces, sizes = cut(tokens)
        _, statistics = kernel.forward(tokens, True, twin.LEAST_VARIANCE)
        rows = tokens.new_empty(n, channels, positions, dtype=dtype)
        launch(_rows, n * pieces, tile, tokens, statistics, rows, *sizes)
        ctx.save_for_backward(tokens, statistics)
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        tokens, statistics = ctx.saved_tensors
        n, _, channels = tokens.shape
        tile, pieces, sizes = cut(tokens)
        shared = tokens, statistics, grad.contiguous()
        parts = statistics.new_empty(n, pieces, 2, channels)
        launch(_inner_products, n * pieces, tile, *shared, parts, *sizes)
        out = tokens.new_empty(tokens.shape)
        launch(_departures_gradient, n * pieces, tile, *shared, parts if pieces == 1 else parts.sum(1), out, *sizes)
        return out, None


@triton.jit
def _centre(statistics: tl.tensor, j: tl.tensor, positions: int, channels: int) -> tuple[tl.tensor, tl.tensor]:
    """An image's means, and 1 / N."""
    deviations = tl.load(statistics + channels + j, j < channels, other=0.0)
    scale = tl.rsqrt(positions * tl.sum(deviations * deviations, 1, keep_dims=True))
    return tl.load(statistics + j, j < channels, other=0.0), scale


@triton.jit
def _rows(
    tokens: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    positions: int,
    channels: int,
    length: int,
    image_stride: int,
    stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    image, start, stop = piece(positions, length)
    j = tl.arange(0, N)[None, :]
    means, scale = _centre(statistics + image * 2 * channels, j, positions, channels)
    for first in range(start, stop, M):
        i = first + tl.arange(0, M).to(tl.int64)[:, None]
        inside = (i < stop) & (j < channels)
        values, _ratio = values_at(tokens + image * image_stride + i * stride + j, inside, channels, True)
        tl.store(rows + (image * channels + j) * positions + i, (values - means) * scale, inside)


@triton.jit
def _inner_products(
    tokens: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    positions: int,
    channels: int,
    length: int,
    image_stride: int,
    stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """By channel, a piece's sums of G and of row·G."""
    image, start, stop = piece(positions, length)
    j = tl.arange(0, N)[None, :]
    means, scale = _centre(statistics + image * 2 * channels, j, positions, channels)
    totals = tl.zeros((M, N), tl.float32)
    products = tl.zeros((M, N), tl.float32)
    for first in range(start, stop, M):
        i = first + tl.arange(0, M).to(tl.int64)[:, None]
        inside = (i < stop) & (j < channels)
        values, _ratio = values_at(tokens + image * image_stride + i * stride + j, inside, channels, True)
        pull = tl.load(grad + (image * channels + j) * positions + i, inside, other=0.0).to(tl.float32)
        totals += pull
        products += (values - means) * pull
    parts += tl.program_id(0).to(tl.int64) * 2 * channels + j
    tl.store(parts, tl.sum(totals, 0, keep_dims=True), j < channels)
    tl.store(parts + channels, tl.sum(products, 0, keep_dims=True) * scale, j < channels)


@triton.jit
def _departures_gradient(
    tokens: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    inner: tl.tensor,
    out: tl.tensor,
    positions: int,
    channels: int,
    length: int,
    image_stride: int,
    stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    image, start, stop = piece(positions, length)
    j = tl.arange(0, N)[None, :]
    means, scale = _centre(statistics + image * 2 * channels, j, positions, channels)
    inner += image * 2 * channels + j
    level = tl.load(inner, j < channels, other=0.0) / positions
    slope = tl.sum(tl.load(inner + channels, j < channels, other=0.0), 1, keep_dims=True) * scale
    for first in range(start, stop, M):
        i = first + tl.arange(0, M).to(tl.int64)[:, None]
        inside = (i < stop) & (j < channels)
        values, ratio = values_at(tokens + image * image_stride + i * stride + j, inside, channels, True)
        pull = tl.load(grad + (image * channels + j) * positions + i, inside, other=0.0).to(tl.float32)
        pull = through_standardising((pull - level - slope * (values - means)) * scale, values, ratio, channels)
        tl.store(out + (image * positions + i) * channels + j, pull, inside)
