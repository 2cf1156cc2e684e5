"""The shipped tile sizes, and the alternatives that tuning may put in their place."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """A program's block of results is m × n. In a product, k is the step along the axis that is summed."""

    m: int
    n: int
    k: int = 1
    warps: int = 4
    stages: int = 3

    def count(self, m: int, n: int = 1) -> int:
        """How many tiles cover m × n."""
        return -(-m // self.m) * -(-n // self.n)


# Compiled for sm_80, every product fits in the 99 KB of shared memory that the smallest Ampere GPUs give a program.
HALF_PRODUCTS = {
    # A short sum has a long epilogue. Two programs of this size share a multiprocessor, and one hides the other's.
    "activate_short": Tile(128, 128, 64),
    "activate": Tile(128, 256, 64, warps=8),
    # Two programs share a multiprocessor, so one can multiply while the other unpacks its mask. Rows are found through
    # an index, and each of those two loads takes two stages.
    "accumulate": Tile(128, 128, 64, stages=5),
    "general": Tile(128, 128, 32, warps=8),
}
# tl.dot needs at least so much on every side, and a word of the mask has so many bits.
LEAST_SIDE = 16
MASK_WORD = 32
FP32_PRODUCT = Tile(64, 128, 16, warps=8)
# One side of these products is the classes, which are usually few.
NARROW_PRODUCTS = {"logits": Tile(64, 64, 32), "residuals": Tile(32, 64, 16)}
# For a kernel that is bound by memory, m is the number of elements, whatever their shape.
STREAM = Tile(2**11, 1)
SHIPPED = (*HALF_PRODUCTS.values(), FP32_PRODUCT, *NARROW_PRODUCTS.values(), STREAM)
# The interpreter's cost is mostly per operation, whatever the size of the block.
INTERPRETED_PRODUCT = Tile(512, 512, 512)

INTERPRETED_ELEMENTS = 2**18
INTERPRETED_POSITIONS = 2**13
WINDOW_POSITIONS = 128
# Triton takes no longer side.
MOST_SIDE = 2**20
H100_PROCESSORS = 132


#: The tile for each kind of work, by names such as "half accumulate". A kind's first word is its family.
Tiling = dict[str, Tile]
ALTERNATIVES = {
    "half": (Tile(128, 128, 64, stages=4), Tile(128, 256, 64, warps=8), Tile(64, 128, 64), Tile(64, 64, 64, stages=4)),
    "fp32": (Tile(128, 128, 16, warps=8), Tile(64, 64, 16), Tile(32, 64, 32)),
    "stream": (Tile(2**10, 1), Tile(2**12, 1, warps=8)),
}
_TILING: ContextVar[Tiling] = ContextVar("tiling")


@contextmanager
def using(tiling: Tiling) -> Iterator[None]:
    """Cut work as `tiling` says. A kind that it lacks is entered in it, with the shipped tile."""
    token = _TILING.set(tiling)
    try:
        yield
    finally:
        _TILING.reset(token)


def current() -> Tiling:
    """The tiling in use. A backward pass runs later and in another thread, so it must be handed this."""
    return _TILING.get({})


def interpreted(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def product_tile(operand: Tensor, m: int, n: int, k: int, kind: str = "general") -> Tile:
    """The tile for an m × k by k × n product in the dtype of `operand`."""
    if interpreted(operand):
        tile = INTERPRETED_PRODUCT
    elif operand.dtype == torch.float32:
        tile = current().setdefault(f"fp32 {kind}", NARROW_PRODUCTS.get(kind, FP32_PRODUCT))
    else:
        tile = current().setdefault(f"half {kind}", HALF_PRODUCTS[kind])
    least = LEAST_SIDE if kind in NARROW_PRODUCTS else MASK_WORD
    return tile._replace(m=_side(m, least, tile.m), n=_side(n, least, tile.n), k=_side(k, LEAST_SIDE, tile.k))


def stream_tile(tensor: Tensor, rows: int, columns: int, widest: int = 1024) -> Tile:
    """The tile for a kernel that is bound by memory. On a GPU it has at most `widest` columns."""
    if interpreted(tensor):
        tile = Tile(INTERPRETED_ELEMENTS, 1)
        widest = max(INTERPRETED_ELEMENTS, widest)
    else:
        tile = current().setdefault("stream", STREAM)
    n = _side(columns, 1, widest)
    return Tile(_side(rows, 1, max(1, tile.m // n)), n, warps=tile.warps if n <= tile.m else 16)


def window_tile(tensor: Tensor, positions: int, filters: int, taps: int) -> Tile:
    """The tile for a small convolution: some positions, with all of the filters and all of a window's taps."""
    most = INTERPRETED_POSITIONS if interpreted(tensor) else WINDOW_POSITIONS
    return Tile(
        _side(positions, LEAST_SIDE, most), _side(filters, LEAST_SIDE, MOST_SIDE), _side(taps, LEAST_SIDE, MOST_SIDE)
    )


def splits(tensor: Tensor, programs: int, steps: int, waves: int = 2, least: int = 4) -> int:
    """Into how many pieces to cut each class's rows, so that a GPU gets about `waves` programs a multiprocessor.

    `programs` is the count without any cut, and `steps` the length of an average class's loop. A piece has at
    least `least` of them.
    """
    if interpreted(tensor):
        return 1
    return max(1, min(waves * _processors(tensor.device) // programs, steps // least))


def _side(length: int, least: int, most: int) -> int:
    return min(most, max(least, 1 << (length - 1).bit_length()))


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else H100_PROCESSORS
