"""Bilinear enlargement of each canvas's top-left square, in Triton.

Output pixel i reads the source at max(0, (i + ½)·side/size − ½). That position is kept as a ratio of integers, so the
weights are exactly 0 and 1 when side equals size.
"""

import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.launch import launch


def stretch(canvas: Tensor, sides: Tensor, out: Tensor) -> None:
    """Fill `out` [n, size, size, 3]."""
    n, size = canvas.shape[:2]
    tile = tiles.stream_tile(canvas, size, 3 * size, widest=256)
    launch(_stretch, n * tile.count(size, 3 * size), tile, canvas, sides, out, size)


@triton.jit
def _taps(index: tl.tensor, side: tl.tensor, size: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two source pixels of an output pixel, and the weight of the second."""
    position = tl.maximum((2 * index + 1) * side - size, 0)
    low = position // (2 * size)
    return low, tl.minimum(low + 1, side - 1), (position % (2 * size)).to(tl.float32) / (2 * size)


@triton.jit
def _blend(line: tl.tensor, left: tl.tensor, right: tl.tensor, weight: tl.tensor, inside: tl.tensor) -> tl.tensor:
    a = tl.load(line + left, inside, other=0).to(tl.float32)
    return a + weight * (tl.load(line + right, inside, other=0).to(tl.float32) - a)


@triton.jit
def _stretch(canvas: tl.tensor, sides: tl.tensor, out: tl.tensor, size: int, M: tl.constexpr, N: tl.constexpr) -> None:
    line = 3 * size
    across, down = tl.cdiv(line, N), tl.cdiv(size, M)
    j = tl.program_id(0) % across * N + tl.arange(0, N)[None, :]
    i = tl.program_id(0) // across % down * M + tl.arange(0, M)[:, None]
    image = (tl.program_id(0) // across // down).to(tl.int64)
    side = tl.minimum(tl.load(sides + image), size)
    inside = (i < size) & (j < line)

    top, bottom, dy = _taps(i, side, size)
    left, right, dx = _taps(j // 3, side, size)
    left = 3 * left + j % 3
    right = 3 * right + j % 3
    upper = _blend(canvas + (image * size + top) * line, left, right, dx, inside & (side > 0))
    lower = _blend(canvas + (image * size + bottom) * line, left, right, dx, inside & (side > 0))
    tl.store(out + (image * size + i) * line + j, tl.div_rn(upper + dy * (lower - upper), 255.0), inside)
