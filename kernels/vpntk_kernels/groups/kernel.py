"""Rows grouped by class: a stable counting sort in Triton, with no atomics and nothing read on the host.

A row's place is the number of rows in lower classes, plus those of its class in earlier blocks, plus those of its class
before it in its own block. One running sum over the counts [classes, blocks] gives the first two.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.blocks import matmul, span
from vpntk_kernels.launch import launch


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
