"""The NTK sums of the shallow network (one hidden layer, no LayerNorm), fused, in Triton. Its twin is `ntk`'s own path.

With z = W·x + b, m = 1[z > 0], h = m ⊙ z, v the output layer's column sums and o its rows:

    N² = ‖m ⊙ v‖²·(‖x‖² + 1) + o·(‖h‖² + 1)        s = w / N
    S = Σ s·m·xᵀ        t = Σ s·m        sums = [v ⊙ S;  v ⊙ t;  √o·Σ s·h;  √o·Σ s]

`_activate` is the first product: it writes m as bits, and each row's three squared norms. `_accumulate` is the second:
it unpacks the bits on the chip. For short half-precision rows, where writing z would cost most, z never leaves the
chip: Σ s·h = rowsum(W ⊙ S) + b ⊙ t, and N allows for the difference between that h and the first product's.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import rounding, tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.ntk.network import Operands
from vpntk_kernels.rows.kernel import Groups, group, lift, matmul, members, piece, span, truncate

# The allowance grows with d. Up to this length it shrinks a row by less than bf16's own rounding does.
LONGEST_ON_CHIP = 512
# Up to this length, the first product's epilogue takes about as long as its loop.
LONGEST_SHORT_ROW = 1024
# The two ways to h differ by at most (d + this) roundings of fp32, with a margin for tensor cores that truncate.
EXTRA_ROUNDINGS = 8
TRUNCATION_MARGIN = 1.5
FP32_EPSILON = 2.0**-23
# The mask's bits in one word.
WORD_BITS = 32

# The rows of a trace's `terms`: s, s as it was accumulated (lifted), 1/N², ‖m ⊙ v‖² and ‖x‖² + 1.
SCALE, LIFTED_SCALE, INVERSE_SQUARE, G_SQUARE, X_SQUARE = map(tl.constexpr, range(5))

_WORD_BITS = tl.constexpr(WORD_BITS)
_SMALLEST_WEIGHT = tl.constexpr(rounding.SMALLEST_WEIGHT)
_LARGEST_SQUARE = tl.constexpr(rounding.LARGEST_NTK_SQUARE)


@dataclass(frozen=True)
class Trace:
    """What the backward pass needs."""

    z: Tensor | None  # fp32 [n, width]
    terms: Tensor  # fp32 [5, n]
    groups: Groups


def forward(
    x: Tensor, labels: Tensor, weights: Tensor, network: Operands, classes: int, keep: bool
) -> tuple[Tensor, Trace]:
    """The sums [classes, dim]. With `keep`, the trace holds z."""
    n, d = x.shape
    (matrix,) = network.weights
    (bias,) = network.biases
    width = len(matrix)
    half = x.dtype != torch.float32
    z = weights.new_empty(n, width) if keep or not half or d > LONGEST_ON_CHIP else None

    tile = tiles.product_tile(x, n, width, d, "activate_short" if d <= LONGEST_SHORT_ROW else "activate")
    parts = tile.count(1, width)
    words = triton.cdiv(width, WORD_BITS)
    bits = x.new_empty(n, words, dtype=torch.int32)
    squares = x.new_empty(parts, 3, n, dtype=torch.float64)
    pointers = x, matrix, bias, network.readout, bits, squares, z
    wide = tl.float32 if half else tl.float64
    launch(_activate, tile.count(n, width), tile, *pointers, n, d, width, words, x.stride(0), WIDE=wide)

    terms = weights.new_empty(5, n)
    slack = 0.0 if z is not None else TRUNCATION_MARGIN * (d + EXTRA_ROUNDINGS) * FP32_EPSILON
    tile = tiles.Tile(2**14 if tiles.interpreted(x) and n > 2**10 else 256, 1)
    inputs = squares, labels, weights, network.magnitudes, terms, x
    shrink = rounding.HALF_SHRINK if half else rounding.SHRINK
    sizes = n, parts, classes, network.outputs, slack
    launch(_scale, tile.count(n), tile, *inputs, *sizes, SHRINK=shrink, LIFT=lift(x.dtype))

    trace = Trace(z, terms, group(labels, terms[SCALE.value], classes))
    return _sums(x, bits, trace, network), trace


def _sums(x: Tensor, bits: Tensor, trace: Trace, network: Operands) -> Tensor:
    (matrix,) = network.weights
    (bias,) = network.biases
    groups = trace.groups
    width, d = matrix.shape
    classes = groups.classes
    tile = tiles.product_tile(x, width, d, groups.mean_size, "accumulate")
    splits = tiles.splits(x, classes * tile.count(width, d), groups.mean_size // tile.k)
    pieces = splits * classes
    parts = tile.count(1, d)
    out = bias.new_empty(pieces, network.dim)
    rowsums = bias.new_empty(pieces, parts, width) if trace.z is None else None
    shared = bits, trace.terms[LIFTED_SCALE.value], groups.order, groups.bounds, network.readout, rowsums, out
    sizes = d, width, bits.shape[1], classes, splits, network.dim
    unlift = 1 / lift(x.dtype)
    launch(_accumulate, pieces * tile.count(width, d), tile, x, matrix, *shared, *sizes, x.stride(0), UNLIFT=unlift)

    tile = tiles.stream_tile(x, groups.mean_size, width, widest=32)
    root = math.sqrt(network.outputs)
    launch(_finish, pieces * tile.count(1, width), tile, bias, trace.z, *shared, *sizes, parts, root, UNLIFT=unlift)
    return out if splits == 1 else out.view(splits, classes, -1).sum(0)


@triton.jit
def _activate(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    readout: tl.tensor,
    bits: tl.tensor,
    squares: tl.tensor,
    z: tl.tensor,
    n: int,
    d: int,
    width: int,
    words: int,
    stride: int,
    WIDE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    parts = tl.cdiv(width, N)
    part = tl.program_id(0) % parts
    rows = span(tl.program_id(0) // parts, M)
    units = span(part, N)
    rows_ok = rows < n
    units_ok = units < width
    x_rows = x + rows * stride
    squares += part.to(tl.int64) * 3 * n + rows

    # The programs that share these rows each take a share of ‖x‖². That keeps x out of registers in the main loop.
    x_square = tl.zeros((M,), tl.float64)
    for start in range(part * K, d, parts * K):
        j = start + tl.arange(0, K)[None, :]
        values = tl.load(x_rows[:, None] + j, rows_ok[:, None] & (j < d), other=0.0).to(WIDE)
        x_square += tl.sum(values * values, 1).to(tl.float64)
    tl.store(squares, x_square, rows_ok)

    total = matmul(tl.zeros((M, N), tl.float32), x_rows, rows_ok, matrix + units * d, units_ok, 1, d, K)
    total += tl.load(bias + units, units_ok, other=0.0)[None, :]
    if z is not None:
        tl.store(z + rows[:, None] * width + units[None, :], total, rows_ok[:, None] & units_ok[None, :])

    active = total > 0
    v = tl.load(readout + units, units_ok, other=0.0).to(WIDE)
    h = tl.where(active, total, 0.0).to(WIDE)
    tl.store(squares + n, tl.sum(tl.where(active, (v * v)[None, :], 0.0), 1), rows_ok)
    tl.store(squares + n + n, tl.sum(h * h, 1), rows_ok)
    flags = tl.where(active, (1 << (tl.arange(0, N) % _WORD_BITS))[None, :], 0)
    word = span(part, N // _WORD_BITS)[None, :]
    packed = tl.sum(tl.reshape(flags, (M, N // _WORD_BITS, _WORD_BITS)), 2)
    tl.store(bits + rows[:, None] * words + word, packed, rows_ok[:, None] & (word < words))


@triton.jit
def _scale(
    squares: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    magnitudes: tl.tensor,
    terms: tl.tensor,
    x: tl.tensor,
    n: int,
    parts: int,
    classes: int,
    outputs: int,
    slack: float,
    SHRINK: tl.constexpr,
    LIFT: tl.constexpr,
    M: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), M)
    ok = rows < n
    x_square = tl.zeros((M,), tl.float64)
    g_square = tl.zeros((M,), tl.float64)
    h_square = tl.zeros((M,), tl.float64)
    at = squares + rows
    for _ in range(parts):
        x_square += tl.load(at, ok, other=0.0)
        g_square += tl.load(at + n, ok, other=0.0)
        h_square += tl.load(at + n + n, ok, other=0.0)
        at = at + n + n + n
    h_norm = tl.sqrt(h_square) + slack * (tl.load(magnitudes) * tl.sqrt(x_square) + tl.load(magnitudes + 1))
    norm_square = g_square * (x_square + 1) + outputs * (h_norm * h_norm + 1)

    weight = tl.load(weights + rows, ok, other=0.0)
    label = tl.load(labels + rows, ok, other=0)
    usable = (norm_square <= _LARGEST_SQUARE) & (x_square <= _LARGEST_SQUARE)
    usable &= (weight >= _SMALLEST_WEIGHT) & (label >= 0) & (label < classes)
    scale = tl.where(usable, weight.to(tl.float64) * SHRINK / tl.sqrt(norm_square), 0.0).to(tl.float32)
    terms += rows
    step = tl.cast(n, tl.int64)
    tl.store(terms, scale, ok)
    tl.store(terms + step * LIFTED_SCALE, truncate(scale * LIFT, x.dtype.element_ty), ok)
    tl.store(terms + step * INVERSE_SQUARE, 1 / norm_square, ok)
    tl.store(terms + step * G_SQUARE, g_square, ok)
    tl.store(terms + step * X_SQUARE, x_square + 1, ok)


@triton.jit
def _accumulate(
    x: tl.tensor,
    matrix: tl.tensor,
    bits: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    readout: tl.tensor,
    rowsums: tl.tensor,
    out: tl.tensor,
    d: int,
    width: int,
    words: int,
    classes: int,
    splits: int,
    dim: int,
    stride: int,
    UNLIFT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Neighbouring programs take the same columns of x for different units, so x is read from memory once.
    down = tl.cdiv(width, M)
    parts = tl.cdiv(d, N)
    unit_tile = tl.program_id(0) % down
    part = tl.program_id(0) // down % parts
    index = tl.program_id(0) // down // parts
    units = span(unit_tile, M)
    j = span(part, N)
    word = span(unit_tile, M // _WORD_BITS)[None, :]
    flags = (1 << tl.arange(0, _WORD_BITS))[None, None, :]
    start, stop = piece(bounds, index, classes, splits)

    # Sᵀ, not S: with the unpacked mask as the left operand, ptxas serialises Hopper's wgmma instructions.
    total = tl.zeros((N, M), tl.float32)
    for first in range(start, stop, K):
        rows, ok = members(order, first, stop, K)
        packed = tl.load(bits + rows[:, None] * words + word, ok[:, None] & (word < words), other=0)
        s = tl.load(scale + rows, ok, other=0.0)
        values = tl.load(x + rows[None, :] * stride + j[:, None], ok[None, :] & (j < d)[:, None], other=0.0)
        active = tl.reshape(packed[:, :, None] & flags, (K, M)) != 0
        total = tl.dot(values, tl.where(active, s[:, None].to(values.dtype), 0), total, input_precision="ieee")
    total = total.T

    units_ok = units < width
    at = units[:, None] * d + j[None, :]
    inside = units_ok[:, None] & (j < d)[None, :]
    if rowsums is not None:
        rowsum = tl.sum(total * tl.load(matrix + at, inside, other=0.0).to(tl.float32), 1)
        tl.store(rowsums + (index.to(tl.int64) * parts + part) * width + units, rowsum, units_ok)
    v = tl.load(readout + units, units_ok, other=0.0) * UNLIFT
    tl.store(out + index.to(tl.int64) * dim + at, total * v[:, None], inside)


@triton.jit
def _finish(
    bias: tl.tensor,
    z: tl.tensor,
    bits: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    readout: tl.tensor,
    rowsums: tl.tensor,
    out: tl.tensor,
    d: int,
    width: int,
    words: int,
    classes: int,
    splits: int,
    dim: int,
    parts: int,
    root: float,
    UNLIFT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """The three small blocks, which follow v ⊙ S."""
    unit_tile = tl.program_id(0) % tl.cdiv(width, N)
    index = tl.program_id(0) // tl.cdiv(width, N)
    units = span(unit_tile, N)
    units_ok = units < width
    start, stop = piece(bounds, index, classes, splits)

    masks = tl.zeros((M, N), tl.float32)
    hiddens = tl.zeros((M, N), tl.float32)
    scales = tl.zeros((M,), tl.float32)
    for first in range(start, stop, M):
        rows, ok = members(order, first, stop, M)
        s = tl.load(scale + rows, ok, other=0.0)
        inside = ok[:, None] & units_ok[None, :]
        if z is not None:
            values = tl.load(z + rows[:, None] * width + units[None, :], inside, other=0.0)
            active = values > 0
            hiddens += tl.where(active, s[:, None] * values, 0.0)
        else:
            packed = tl.load(bits + rows[:, None] * words + (units // _WORD_BITS)[None, :], inside, other=0)
            active = (packed >> (units % _WORD_BITS).to(tl.int32)[None, :]) & 1 != 0
        masks += tl.where(active, s[:, None], 0.0)
        scales += s

    t = tl.sum(masks, 0)
    if z is not None:
        hidden = tl.sum(hiddens, 0)
    else:
        hidden = tl.load(bias + units, units_ok, other=0.0) * t
        for part in range(parts):
            hidden += tl.load(rowsums + (index.to(tl.int64) * parts + part) * width + units, units_ok, other=0.0)
    out += index.to(tl.int64) * dim + tl.cast(width, tl.int64) * d
    tl.store(out + units, t * UNLIFT * tl.load(readout + units, units_ok, other=0.0), units_ok)
    tl.store(out + width + units, hidden * UNLIFT * root, units_ok)
    tl.store(out + 2 * width, tl.sum(scales, 0) * UNLIFT * root, unit_tile == 0)
