"""The gradient of the shallow network's NTK sums with respect to x, fused, in Triton. The names are `shallow`'s.

For a class's gradient [G; G_b; G_h; G_o], and σ' the slope of sigmoid(surrogate·z), or 0 in the exact mode:

    A = G·x + G_b        q = (⟨m ⊙ v, A⟩ + √o·(⟨h, G_h⟩ + G_o)) / N²
    dz = m ⊙ (√o·G_h − q·o·h) + σ' ⊙ v ⊙ (A − q·(‖x‖² + 1)·m ⊙ v)
    dx = s·(Gᵀ·(m ⊙ v) + Wᵀ·dz − q·‖m ⊙ v‖²·x)

For fp16 rows as well, the three products run in bf16, whose range holds any gradient without loss scaling.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.ntk.network import Operands
from vpntk_kernels.ntk.shallow import G_SQUARE, INVERSE_SQUARE, X_SQUARE, Trace
from vpntk_kernels.products.kernel import class_matmul
from vpntk_kernels.rows.kernel import grouped_matmul, matmul, members, span


def backward(grad: Tensor, x: Tensor, trace: Trace, network: Operands, surrogate: float) -> Tensor:
    """`grad` [classes, dim], contiguous, gives [n, d]."""
    n, d = x.shape
    width = len(network.readout)
    groups = trace.groups
    dtype = torch.float32 if x.dtype == torch.float32 else torch.bfloat16
    # `dim` is often odd. In the copy every class's matrix is aligned, as wide loads need.
    matrices = grad[:, : width * d].unflatten(1, (width, d)).to(dtype, copy=True, memory_format=torch.contiguous_format)
    projected = class_matmul(x, matrices.mT, groups)

    g, dz = x.new_empty(2, n, width, dtype=dtype)
    radial = grad.new_empty(n)
    tile = tiles.stream_tile(x, n, width)
    inputs = projected, trace.z, grad[:, width * d :], network.readout, groups.labels, trace.terms
    sizes = n, width, grad.stride(0), math.sqrt(network.outputs)
    launch(_pull, tile.count(n), tile, *inputs, g, dz, radial, *sizes, surrogate, SOFT=surrogate > 0)

    dx = x.new_zeros(n, d)
    tile = tiles.product_tile(matrices, n, d, width)
    pointers = x, g, dz, radial, matrices, network.weights[0].to(dtype), trace.terms, dx
    grouping = groups.labels, groups.order, groups.bounds, groups.classes
    launch(_gradient, tile.count(n, d), tile, *pointers, *grouping, d, width, x.stride(0), width * d)
    return dx


@triton.jit
def _pull(
    projected: tl.tensor,
    z: tl.tensor,
    small: tl.tensor,
    readout: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    g: tl.tensor,
    dz: tl.tensor,
    radial: tl.tensor,
    n: int,
    width: int,
    dim: int,
    root: float,
    surrogate: float,
    SOFT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Write m ⊙ v, dz and q·‖m ⊙ v‖². The first loop finds q, and the second finds its inputs in cache."""
    rows = span(tl.program_id(0), M)[:, None]
    ok = tl.load(terms + rows, rows < n, other=0.0) > 0
    small += tl.load(labels + rows, ok, other=0) * dim
    step = tl.cast(n, tl.int64)

    products = tl.zeros((M, N), tl.float32)
    for start in range(0, width, N):
        j = start + tl.arange(0, N)[None, :]
        values, v, a, pull = _operands(projected, z, small, readout, rows, ok, j, width, root)
        products += tl.where(values > 0, v * a + values * pull, 0.0)
    inner = tl.sum(products, 1)[:, None] + root * tl.load(small + 2 * width, ok, other=0.0)
    q = inner * tl.load(terms + step * INVERSE_SQUARE + rows, ok, other=0.0)
    tl.store(radial + rows, q * tl.load(terms + step * G_SQUARE + rows, ok, other=0.0), ok)
    along_g = q * tl.load(terms + step * X_SQUARE + rows, ok, other=0.0)

    for start in range(0, width, N):
        j = start + tl.arange(0, N)[None, :]
        values, v, a, pull = _operands(projected, z, small, readout, rows, ok, j, width, root)
        masked = tl.where(values > 0, v, 0.0)
        result = tl.where(values > 0, pull - q * root * root * values, 0.0)
        if SOFT:
            decay = tl.exp(-surrogate * tl.abs(values))
            result += surrogate * decay / ((1 + decay) * (1 + decay)) * v * (a - along_g * masked)
        tl.store(g + rows * width + j, masked, ok & (j < width))
        tl.store(dz + rows * width + j, result, ok & (j < width))


@triton.jit
def _operands(
    projected: tl.tensor,
    z: tl.tensor,
    small: tl.tensor,
    readout: tl.tensor,
    rows: tl.tensor,
    ok: tl.tensor,
    j: tl.tensor,
    width: int,
    root: float,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """z, v, A and √o·G_h for units `j` of some rows."""
    inside = ok & (j < width)
    return (
        tl.load(z + rows * width + j, inside, other=0.0),
        tl.load(readout + j, j < width, other=0.0),
        tl.load(projected + rows * width + j, inside, other=0.0) + tl.load(small + j, inside, other=0.0),
        root * tl.load(small + width + j, inside, other=0.0),
    )


@triton.jit
def _gradient(
    x: tl.tensor,
    g: tl.tensor,
    dz: tl.tensor,
    radial: tl.tensor,
    matrices: tl.tensor,
    matrix: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    classes: int,
    d: int,
    width: int,
    stride: int,
    class_stride: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    first = tl.program_id(0) // tl.cdiv(d, N) * M
    j = span(tl.program_id(0) % tl.cdiv(d, N), N)
    stop = tl.load(bounds + classes)
    rows, ok = members(order, first, stop, M)
    total = matmul(tl.zeros((M, N), tl.float32), dz + rows * width, ok, matrix + j, j < d, d, width, K)
    total = grouped_matmul(
        total, g + rows * width, matrices + j, j < d, d, class_stride, width, labels, order, bounds, first, stop, M, K
    )
    inside = ok[:, None] & (j < d)[None, :]
    values = tl.load(x + rows[:, None] * stride + j[None, :], inside, other=0.0).to(tl.float32)
    total -= tl.load(radial + rows, ok, other=0.0)[:, None] * values
    tl.store(out + rows[:, None] * d + j[None, :], total * tl.load(scale + rows, ok, other=0.0)[:, None], inside)
