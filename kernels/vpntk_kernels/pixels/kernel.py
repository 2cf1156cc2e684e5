"""Bilinear enlargement and the wavelets' modulus, in Triton.

`_stretch`: output pixel i reads the source at max(0, (i + ½)·side/size − ½). That position is kept as a ratio of
integers, so the weights are exactly 0 and 1 when side equals size.

`_modulus`: each position's window is gathered once, with its indices clamped in place of padding, and meets the real
and the imaginary filters of all angles in two products. Only the modulus is written.
"""

import triton
import triton.language as tl
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.launch import launch
from vpntk_kernels.pixels import twin
from vpntk_kernels.rows.kernel import span

_SOFTENING = tl.constexpr(twin.SOFTENING)


def stretch(canvas: Tensor, sides: Tensor, out: Tensor) -> None:
    """Fill `out` [n, size, size, 3]."""
    n, size = canvas.shape[:2]
    tile = tiles.stream_tile(canvas, size, 3 * size, widest=256)
    launch(_stretch, n * tile.count(size, 3 * size), tile, canvas, sides, out, size)


def modulus(maps: Tensor, filters: Tensor, stride: int) -> Tensor:
    n, channels, side, _ = maps.shape
    angles = len(filters) // 2
    window = filters.shape[-1]
    out_side = triton.cdiv(side, stride)
    out = maps.new_empty(n, channels * angles, out_side, out_side)
    positions = n * channels * out_side**2
    tile = tiles.window_tile(maps, positions, angles, window**2)
    sizes = positions, side, out_side, stride, angles
    launch(_modulus, tile.count(positions), tile, maps.contiguous(), filters.contiguous(), out, *sizes, WINDOW=window)
    return out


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
    across = tl.cdiv(line, N)
    down = tl.cdiv(size, M)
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


@triton.jit
def _modulus(
    maps: tl.tensor,
    filters: tl.tensor,
    out: tl.tensor,
    positions: int,
    side: int,
    out_side: int,
    stride: int,
    angles: int,
    WINDOW: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    at = span(tl.program_id(0), M)[:, None]
    area = out_side * out_side
    plane = at // area
    place = (at % area).to(tl.int32)
    taps = tl.arange(0, K)
    is_tap = taps < WINDOW * WINDOW
    y = tl.minimum(tl.maximum(place // out_side * stride + (taps // WINDOW - WINDOW // 2)[None, :], 0), side - 1)
    x = tl.minimum(tl.maximum(place % out_side * stride + (taps % WINDOW - WINDOW // 2)[None, :], 0), side - 1)
    windows = tl.load(maps + plane * side * side + (y * side + x), (at < positions) & is_tap[None, :], other=0.0)

    angle = tl.arange(0, N)[None, :]
    weights = filters + angle * WINDOW * WINDOW + taps[:, None]
    is_weight = is_tap[:, None] & (angle < angles)
    real = tl.dot(windows, tl.load(weights, is_weight, other=0.0), input_precision="ieee")
    weights += angles * WINDOW * WINDOW
    imaginary = tl.dot(windows, tl.load(weights, is_weight, other=0.0), input_precision="ieee")
    moduli = tl.sqrt_rn(real * real + _SOFTENING + imaginary * imaginary)
    tl.store(out + (plane * angles + angle) * area + place, moduli, (at < positions) & (angle < angles))
