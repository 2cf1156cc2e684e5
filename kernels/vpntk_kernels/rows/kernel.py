"""What the Triton kernels do with rows: address them, take their norms in float64, and group them by class.

The grouping is a stable counting sort, with no atomics and nothing read on the host. A row's place is the number of
rows in lower classes, plus those of its class in earlier tiles, plus those of its class before it in its own tile. One
running sum over the counts [classes, tiles] gives the first two.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.launch import launch

STEPS_PER_PIECE = 16
# The bits of an fp32 number that each half precision keeps, and fp16's smallest normal number.
_BF16_BITS = tl.constexpr(-(2**16))
_FP16_BITS = tl.constexpr(-(2**13))
_FP16_SMALLEST = tl.constexpr(2.0**-14)


def lift(dtype: torch.dtype) -> float:
    """The power of two by which coefficients in [0, 1] are raised, so that fp16 holds the small ones too."""
    return 2.0**14 if dtype == torch.float16 else 1.0


@triton.jit
def span(index: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The indices that tile number `index` covers. They are int64, and so is every offset made from them."""
    return index.to(tl.int64) * SIDE + tl.arange(0, SIDE)


@triton.jit
def truncate(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 towards zero to a value that `dtype` holds exactly, so that a later cast cannot enlarge it."""
    if dtype == tl.bfloat16:
        value = (value.to(tl.int32, bitcast=True) & _BF16_BITS).to(tl.float32, bitcast=True)
    elif dtype == tl.float16:
        value = (value.to(tl.int32, bitcast=True) & _FP16_BITS).to(tl.float32, bitcast=True)
        value = tl.where(tl.abs(value) < _FP16_SMALLEST, 0.0, value)
    return value


@triton.jit
def matmul(
    total: tl.tensor,
    a_rows: tl.tensor,
    rows_ok: tl.tensor,
    b_columns: tl.tensor,
    columns_ok: tl.tensor,
    b_step: int,
    depth: int,
    K: tl.constexpr,
) -> tl.tensor:
    """total + A·B in the dtype of B, from pointers to the start of each row of A and of each column of B."""
    steps = tl.arange(0, K)
    a_at = a_rows[:, None] + steps[None, :]
    b_at = b_columns[None, :] + steps.to(tl.int64)[:, None] * b_step
    for start in range(0, depth, K):
        inside = steps < depth - start
        a = tl.load(a_at, rows_ok[:, None] & inside[None, :], other=0.0)
        b = tl.load(b_at, inside[:, None] & columns_ok[None, :], other=0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        a_at += K
        b_at += tl.cast(b_step, tl.int64) * K
    return total


def pieces_of(length: int, tile: tiles.Tile) -> int:
    """Long rows are cut into pieces, so that few rows fill a GPU."""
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


@dataclass(frozen=True)
class Groups:
    classes: int
    labels: Tensor  # int64 [n]
    order: Tensor  # int32 [n]: the grouped rows, class by class; what follows them is undefined
    bounds: Tensor  # int32 [classes + 1]: class c is order[bounds[c] : bounds[c + 1]]

    @property
    def mean_size(self) -> int:
        return -(-len(self.order) // self.classes)


def group(labels: Tensor, scale: Tensor, classes: int) -> Groups:
    """Group the rows whose scale is positive. The others are in no group, so no product ever reads them."""
    n = len(labels)
    tile = tiles.Tile(512, 64) if tiles.interpreted(labels) else tiles.Tile(128, 16)
    blocks = tile.count(n)
    counts = labels.new_empty(classes * blocks + 1, dtype=torch.int32)
    launch(_count, tile.count(n, classes), tile, labels, scale, counts, n, classes, blocks)
    starts = counts.cumsum(0, dtype=torch.int32)
    groups = Groups(classes, labels, counts.new_empty(n), counts.new_empty(classes + 1))
    launch(_place, blocks, tile, labels, scale, starts, groups.order, groups.bounds, n, classes, blocks)
    return groups


@triton.jit
def _keys(labels: tl.tensor, scale: tl.tensor, rows: tl.tensor, n: int) -> tl.tensor:
    grouped = tl.load(scale + rows, rows < n, other=0.0) > 0
    return tl.load(labels + rows, grouped, other=-1).to(tl.int32)


@triton.jit
def _count(
    labels: tl.tensor,
    scale: tl.tensor,
    counts: tl.tensor,
    n: int,
    classes: int,
    blocks: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    block = tl.program_id(0) % blocks
    wanted = span(tl.program_id(0) // blocks, N)
    matches = wanted[:, None] == _keys(labels, scale, span(block, M), n)[None, :]
    tl.store(counts + 1 + wanted * blocks + block, tl.sum(matches.to(tl.int32), 1), wanted < classes)
    tl.store(counts, 0, tl.program_id(0) == 0)


@triton.jit
def _place(
    labels: tl.tensor,
    scale: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    n: int,
    classes: int,
    blocks: int,
    M: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    rows = span(block, M)
    keys = _keys(labels, scale, rows, n)
    lanes = tl.arange(0, M)
    earlier = (keys[:, None] == keys[None, :]) & (lanes[:, None] < lanes[None, :])
    start = tl.load(starts + keys.to(tl.int64) * blocks + block, keys >= 0, other=0)
    tl.store(order + start + tl.sum(earlier.to(tl.int32), 0), rows.to(tl.int32), keys >= 0)
    for first in range(block * M, classes + 1, blocks * M):
        label = lanes.to(tl.int64) + first
        tl.store(bounds + label, tl.load(starts + label * blocks, label <= classes, other=0), label <= classes)


@triton.jit
def piece(bounds: tl.tensor, index: tl.tensor, classes: int, splits: int) -> tuple[tl.tensor, tl.tensor]:
    """The places in `order` of piece number `index` = split·classes + class."""
    start = tl.load(bounds + index % classes)
    stop = tl.load(bounds + index % classes + 1)
    length = tl.cdiv(stop - start, splits)
    start += index // classes * length
    return start, tl.minimum(start + length, stop)


@triton.jit
def members(order: tl.tensor, first: int, stop: tl.tensor, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows at SIDE places of `order`, and which of those places come before `stop`."""
    places = first + tl.arange(0, SIDE)
    return tl.load(order + places, places < stop, other=0).to(tl.int64), places < stop


@triton.jit
def grouped_matmul(
    total: tl.tensor,
    a_rows: tl.tensor,
    b_columns: tl.tensor,
    columns_ok: tl.tensor,
    b_step: int,
    class_stride: int,
    depth: int,
    labels: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    M: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """total + A·B[class] for the M grouped rows from place `first`, with one product for each class among them."""
    places = first + tl.arange(0, M)
    start = first
    while start < tl.minimum(first + M, stop):
        label = tl.load(labels + tl.load(order + start))
        end = tl.load(bounds + label + 1)
        inside = (places >= start) & (places < end)
        total = matmul(total, a_rows, inside, b_columns + label * class_stride, columns_ok, b_step, depth, K)
        start = end
    return total
