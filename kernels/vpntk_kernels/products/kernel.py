"""Matrix products grouped by class, in Triton.

    layer_sums, triangle_sums:  out[c] = Σ_{i in class c} scale_i·left_i·right_iᵀ
    class_matmul:               out[i] = x_i·matrices[class of i]

Rows are gathered through the groups' order, so nothing is copied into sorted form. Where there are too few classes to
fill a GPU, each is cut into pieces whose sums are added afterwards, in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.backend import unit_stride
from vpntk_kernels.launch import launch
from vpntk_kernels.rows.kernel import Groups, grouped_matmul, lift, members, piece, span, truncate


def layer_sums(left: Tensor, right: Tensor, scale: Tensor, groups: Groups, out: Tensor) -> None:
    """Fill `out` [classes, p·q + p] with Σ scale·left·rightᵀ, then Σ scale·left, for left [n, p] and right [n, q].

    `left` is fp32 with |scale·left| ≤ 1. The product runs in the dtype of `right`.
    """
    _sums(left, right, scale, groups, out, triangle=False)


def triangle_sums(u: Tensor, scale: Tensor, groups: Groups) -> Tensor:
    """The upper triangle of Σ scale·u·uᵀ, row by row, with the entries off the diagonal times √2."""
    out = u.new_empty(groups.classes, u.shape[1] * (u.shape[1] + 1) // 2)
    _sums(u, u, scale, groups, out, triangle=True)
    return out


def class_matmul(x: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """Each row of `x` [n, p] times its class's matrix [classes, p, q], in fp32. A row in no group gives zeros."""
    n, p = x.shape
    q = matrices.shape[2]
    x = unit_stride(x)
    out = x.new_zeros(n, q, dtype=torch.float32)
    tile = tiles.product_tile(matrices, n, q, p)
    pointers = x, matrices, out, groups.labels, groups.order, groups.bounds
    launch(_class_matmul, tile.count(n, q), tile, *pointers, p, q, groups.classes, x.stride(0), *matrices.stride())
    return out


def _sums(left: Tensor, right: Tensor, scale: Tensor, groups: Groups, out: Tensor, triangle: bool) -> None:
    p = left.shape[1]
    q = right.shape[1]
    tile = tiles.product_tile(right, p, q, groups.mean_size)
    programs = groups.classes * tile.count(p, q)
    splits = tiles.splits(right, programs, groups.mean_size // tile.k, waves=4)
    partial = out if splits == 1 else out.new_empty(splits * groups.classes, out.shape[1])
    pointers = left, right, scale, groups.order, groups.bounds, partial
    sizes = p, q, groups.classes, splits, left.stride(0), right.stride(0), partial.stride(0)
    launch(_outer_products, splits * programs, tile, *pointers, *sizes, LIFT=lift(right.dtype), TRIANGLE=triangle)
    if splits > 1:
        torch.sum(partial.view(splits, *out.shape), 0, out=out)


@triton.jit
def _scaled(
    left: tl.tensor, scale: tl.tensor, rows: tl.tensor, rows_ok: tl.tensor, i: tl.tensor, p: int, stride: int
) -> tl.tensor:
    """scale·left for entries `i` of some rows."""
    values = tl.load(left + rows[:, None] * stride + i[None, :], rows_ok[:, None] & (i < p)[None, :], other=0.0)
    return values * tl.load(scale + rows, rows_ok, other=0.0)[:, None]


@triton.jit
def _outer_products(
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    p: int,
    q: int,
    classes: int,
    splits: int,
    left_stride: int,
    right_stride: int,
    out_stride: int,
    LIFT: tl.constexpr,
    TRIANGLE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    across = tl.cdiv(q, N)
    down = tl.cdiv(p, M)
    column_tile = tl.program_id(0) % across
    row_tile = tl.program_id(0) // across % down
    index = tl.program_id(0) // across // down
    if TRIANGLE and (column_tile + 1) * N <= row_tile * M:
        return
    i = span(row_tile, M)
    j = span(column_tile, N)
    start, stop = piece(bounds, index, classes, splits)
    out += index.to(tl.int64) * out_stride

    # Transposed: with a computed left operand, ptxas serialises Hopper's wgmma instructions.
    total = tl.zeros((N, M), tl.float32)
    for first in range(start, stop, K):
        rows, rows_ok = members(order, first, stop, K)
        b = tl.load(right + rows[None, :] * right_stride + j[:, None], rows_ok[None, :] & (j < q)[:, None], other=0.0)
        a = truncate(_scaled(left, scale, rows, rows_ok, i, p, left_stride) * LIFT, b.dtype)
        total = tl.dot(b, a.to(b.dtype), total, input_precision="ieee")
    total = total.T * (1 / LIFT)
    inside = (i < p)[:, None] & (j < q)[None, :]

    if TRIANGLE:
        total = tl.where(i[:, None] == j[None, :], total, total * 2**0.5)
        tl.store(out + (i * (2 * q - i - 1) // 2)[:, None] + j[None, :], total, inside & (i[:, None] <= j[None, :]))
    else:
        tl.store(out + i[:, None] * q + j[None, :], total, inside)
        if column_tile == 0:
            bias = tl.zeros((K, M), tl.float32)
            for first in range(start, stop, K):
                rows, rows_ok = members(order, first, stop, K)
                bias += _scaled(left, scale, rows, rows_ok, i, p, left_stride)
            tl.store(out + tl.cast(p, tl.int64) * q + i, tl.sum(bias, 0), i < p)


@triton.jit
def _class_matmul(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    p: int,
    q: int,
    classes: int,
    x_stride: int,
    class_stride: int,
    p_stride: tl.tensor,
    q_stride: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    first = tl.program_id(0) // tl.cdiv(q, N) * M
    j = span(tl.program_id(0) % tl.cdiv(q, N), N)
    stop = tl.load(bounds + classes)
    rows, rows_ok = members(order, first, stop, M)
    total = tl.zeros((M, N), tl.float32)
    x_rows = x + rows * x_stride
    columns = matrices + j * q_stride
    total = grouped_matmul(
        total, x_rows, columns, j < q, p_stride, class_stride, p, labels, order, bounds, first, stop, M, K
    )
    tl.store(out + rows[:, None] * q + j[None, :], total, rows_ok[:, None] & (j < q)[None, :])
