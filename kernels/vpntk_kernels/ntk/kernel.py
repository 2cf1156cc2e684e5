"""The factors of a network's per-sample gradient, in Triton. `twin` gives the formulas.

Bias, ReLU and mask are epilogues of the products, and one kernel takes the last hidden layer from z to ĥ and g. Only
the first layer runs in half precision: rounding its output would flip masks in the second.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.ntk.network import LAYER_NORM_EPS, Operands
from vpntk_kernels.rows.kernel import matmul, span


def preactivate(x: Tensor, network: Operands) -> Tensor:
    """z₁ [n, width] in fp32."""
    return _product(x, network.weights[0].T, bias=network.biases[0])


def factors(z: Tensor, network: Operands) -> tuple[list[Tensor], list[Tensor]]:
    """From z₁, each hidden layer's g and each later layer's input a."""
    if len(network.weights) == 1:
        g, a = _last_hidden(z, network)
        return [g], [a]
    h = z.relu()
    g, a = _last_hidden(_product(h, network.weights[1].T, bias=network.biases[1]), network)
    return [_product(g, network.weights[1], gate=z), g], [h, a]


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """(a·b + bias) ⊙ 1[gate > 0] in fp32."""
    n, p = a.shape
    q = b.shape[1]
    out = a.new_empty(n, q, dtype=torch.float32)
    tile = tiles.product_tile(b, n, q, p, "activate_short")
    launch(_linear, tile.count(n, q), tile, a, b, bias, gate, out, n, p, q, a.stride(0), *b.stride())
    return out


def _last_hidden(z: Tensor, network: Operands) -> tuple[Tensor, Tensor]:
    n, width = z.shape
    g = torch.empty_like(z)
    a = torch.empty_like(z)
    tile = tiles.stream_tile(z, n, width, widest=triton.next_power_of_2(width))
    eps = LAYER_NORM_EPS if network.layer_norm else None
    launch(_head, tile.count(n), tile, z, network.readout, g, a, n, width, EPS=eps)
    return g, a


@triton.jit
def _linear(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    n: int,
    p: int,
    q: int,
    a_stride: int,
    p_stride: tl.tensor,
    q_stride: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0) // tl.cdiv(q, N), M)
    j = span(tl.program_id(0) % tl.cdiv(q, N), N)
    total = matmul(tl.zeros((M, N), tl.float32), a + rows * a_stride, rows < n, b + j * q_stride, j < q, p_stride, p, K)
    at = rows[:, None] * q + j[None, :]
    inside = (rows < n)[:, None] & (j < q)[None, :]
    if bias is not None:
        total += tl.load(bias + j, j < q, other=0.0)[None, :]
    if gate is not None:
        total = tl.where(tl.load(gate + at, inside, other=0.0) > 0, total, 0.0)
    tl.store(out + at, total, inside)


@triton.jit
def _head(
    z: tl.tensor,
    readout: tl.tensor,
    g: tl.tensor,
    a: tl.tensor,
    n: int,
    width: int,
    EPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), M)[:, None]
    j = tl.arange(0, N)[None, :]
    inside = (rows < n) & (j < width)
    values = tl.load(z + rows * width + j, inside, other=0.0)
    h = tl.where(values > 0, values, 0.0)
    v = tl.load(readout + j, j < width, other=0.0)
    if EPS is not None:
        centred = tl.where(j < width, h - tl.sum(h, 1)[:, None] / width, 0.0)
        spread = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / width + EPS)
        h = centred * spread
        v = (v - tl.sum(v, 1)[:, None] / width - h * (tl.sum(v * h, 1)[:, None] / width)) * spread
    tl.store(a + rows * width + j, h, inside)
    tl.store(g + rows * width + j, tl.where(values > 0, v, 0.0), inside)
