"""Sums of scale·[u; t²] by class, with u = r₁·x and t = r₂·x, in Triton. With one row of `ratios`, only scale·u.

For a class's gradient [G₁; G₂], a row's is  scale·(r₁·(G₁ − u·⟨u, G₁⟩) + 2·r₂·t ⊙ (G₂ − t²·⟨t², G₂⟩)).

The sums read x once. The gradient reads it twice, first for the two inner products. Neither stores u or t².
"""

import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.rows.kernel import Groups, members, piece, pieces_of, span


def sums(x: Tensor, ratios: Tensor, scale: Tensor, groups: Groups) -> Tensor:
    """`x` [n, d], `ratios` [orders, n] and `scale` [n] give [classes, orders·d]."""
    n, d = x.shape
    orders = len(ratios)
    tile = tiles.stream_tile(x, groups.mean_size, d, widest=256)
    programs = groups.classes * tile.count(1, d)
    splits = tiles.splits(x, programs, groups.mean_size // tile.m, waves=8)
    out = scale.new_empty(splits * groups.classes, orders * d)
    pointers = x, ratios, scale, groups.order, groups.bounds, out
    launch(_sums, splits * programs, tile, *pointers, n, d, groups.classes, splits, x.stride(0), ORDERS=orders)
    return out if splits == 1 else out.view(splits, groups.classes, -1).sum(0)


def gradient(grad: Tensor, x: Tensor, ratios: Tensor, normalised: Tensor, scale: Tensor, groups: Groups) -> Tensor:
    """The gradient with respect to `x`. `normalised` [n] is 1 where r₁ depends on the row, and otherwise 0."""
    n, d = x.shape
    orders = len(ratios)
    tile = tiles.stream_tile(x, n, d)
    pieces = pieces_of(d, tile)
    shared = x, grad, ratios, scale, groups.labels
    inner = scale.new_empty(pieces, orders, n)
    launch(_inner_products, tile.count(n) * pieces, tile, *shared, inner, n, d, pieces, x.stride(0), ORDERS=orders)
    inner = inner[0] if pieces == 1 else inner.sum(0)
    out = x.new_empty(n, d)
    launch(_gradient, tile.count(n, d), tile, *shared, inner, normalised, out, n, d, x.stride(0), ORDERS=orders)
    return out


@triton.jit
def _sums(
    x: tl.tensor,
    ratios: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    n: int,
    d: int,
    classes: int,
    splits: int,
    stride: int,
    ORDERS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    j = span(tl.program_id(0) % tl.cdiv(d, N), N)
    index = tl.program_id(0) // tl.cdiv(d, N)
    start, stop = piece(bounds, index, classes, splits)
    firsts = tl.zeros((M, N), tl.float32)
    seconds = tl.zeros((M, N), tl.float32)
    for first in range(start, stop, M):
        rows, ok = members(order, first, stop, M)
        values = tl.load(x + rows[:, None] * stride + j[None, :], ok[:, None] & (j < d)[None, :], other=0.0)
        values = values.to(tl.float32)
        weight = tl.load(scale + rows, ok, other=0.0)[:, None]
        firsts += weight * (values * tl.load(ratios + rows, ok, other=0.0)[:, None])
        if ORDERS == 2:
            t = values * tl.load(ratios + n + rows, ok, other=0.0)[:, None]
            seconds += weight * (t * t)
    out += index.to(tl.int64) * ORDERS * d + j
    tl.store(out, tl.sum(firsts, 0), j < d)
    if ORDERS == 2:
        tl.store(out + d, tl.sum(seconds, 0), j < d)


@triton.jit
def _inner_products(
    x: tl.tensor,
    grad: tl.tensor,
    ratios: tl.tensor,
    scale: tl.tensor,
    labels: tl.tensor,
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
    ok = tl.load(scale + rows, rows < n, other=0.0) > 0
    pulls = grad + tl.load(labels + rows, ok, other=0)[:, None] * ORDERS * d
    r1 = tl.load(ratios + rows, ok, other=0.0)[:, None]
    r2 = tl.load(ratios + (ORDERS - 1) * n + rows, ok, other=0.0)[:, None]
    firsts = tl.zeros((M, N), tl.float32)
    seconds = tl.zeros((M, N), tl.float32)
    for start in range(part * N, d, pieces * N):
        j = start + tl.arange(0, N)[None, :]
        inside = ok[:, None] & (j < d)
        values = tl.load(x + rows[:, None] * stride + j, inside, other=0.0).to(tl.float32)
        firsts += values * r1 * tl.load(pulls + j, inside, other=0.0)
        if ORDERS == 2:
            t = values * r2
            seconds += t * t * tl.load(pulls + d + j, inside, other=0.0)
    out += part.to(tl.int64) * ORDERS * n + rows
    tl.store(out, tl.sum(firsts, 1), rows < n)
    if ORDERS == 2:
        tl.store(out + n, tl.sum(seconds, 1), rows < n)


@triton.jit
def _gradient(
    x: tl.tensor,
    grad: tl.tensor,
    ratios: tl.tensor,
    scale: tl.tensor,
    labels: tl.tensor,
    inner: tl.tensor,
    normalised: tl.tensor,
    out: tl.tensor,
    n: int,
    d: int,
    stride: int,
    ORDERS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    # Neighbouring programs take the same columns of different rows, so they find the classes' gradients in cache.
    rows = span(tl.program_id(0) % tl.cdiv(n, M), M)[:, None]
    j = span(tl.program_id(0) // tl.cdiv(n, M), N)[None, :]
    weight = tl.load(scale + rows, rows < n, other=0.0)
    ok = weight > 0
    inside = ok & (j < d)
    pulls = grad + tl.load(labels + rows, ok, other=0) * ORDERS * d + j
    values = tl.load(x + rows * stride + j, inside, other=0.0).to(tl.float32)
    r1 = tl.load(ratios + rows, ok, other=0.0)
    along = tl.load(inner + rows, ok, other=0.0) * tl.load(normalised + rows, ok, other=0.0)
    dx = r1 * (tl.load(pulls, inside, other=0.0) - values * r1 * along)
    if ORDERS == 2:
        r2 = tl.load(ratios + n + rows, ok, other=0.0)
        t = values * r2
        dx += 2 * r2 * t * (tl.load(pulls + d, inside, other=0.0) - t * t * tl.load(inner + n + rows, ok, other=0.0))
    tl.store(out + rows * d + j, weight * dx, (rows < n) & (j < d))
