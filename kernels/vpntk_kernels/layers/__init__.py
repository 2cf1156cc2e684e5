"""What an extractor's layer says of an image, wherever in the image it is: each channel's mean and deviation.

    r = [mean(v); √(var(v) + least_variance)] over the positions,    row = r / ‖r‖

v is the map, or the map standardised at each position. For a row's gradient G, that of r is
g = (G − row·⟨row, G⟩) / ‖r‖, and that of v is (g₁ + g₂ ⊙ (v − mean) / deviation) / positions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vpntk_kernels.backend import DTYPES, implementation, load, uses_triton
from vpntk_kernels.layers import twin
from vpntk_kernels.rounding import true_fp32


def layer_statistics(
    maps: Tensor, *, standardise: bool = False, least_variance: float = twin.LEAST_VARIANCE, backend: str = "auto"
) -> Tensor:
    """Turn `maps` [n, c, h, w] into fp32 rows [n, 2c]: the channels' means, then their deviations.

    As computed, a row's norm is within 2e-6 of 1 and never above it. A map that is not finite gives a row of NaN, which
    every sum drops. With `standardise`, each position is first normalised over its channels. A map whose channels are
    adjacent, such as a view of a transformer's tokens, is not copied. Its gradient has its dtype, channels last.
    """
    if not least_variance > 0:
        raise ValueError(f"least_variance must be positive, not {least_variance}")
    tokens = _tokens(maps)
    if torch.compiler.is_compiling():
        return twin.closed(tokens, standardise, least_variance)
    triton = uses_triton(backend, maps.device) and len(maps) > 0
    return _Statistics.apply(tokens, standardise, least_variance, triton)


def layer_positions(maps: Tensor, *, dtype: torch.dtype = torch.float32, backend: str = "auto") -> Tensor:
    """What sets each position of `maps` [n, c, h, w] apart: contiguous maps of that shape, in `dtype`.

    Each position is normalised over its channels, their mean over the image is taken off, and the image is scaled to
    norm 1, up to rounding. One that is the same everywhere gives zeros, and one that is not finite gives NaN.
    """
    tokens = _tokens(maps)
    if torch.compiler.is_compiling() or not uses_triton(backend, maps.device) or len(maps) == 0:
        return twin.layer_positions(tokens, dtype).view(maps.shape)
    rows: Tensor = load("layers.positions").Positions.apply(tokens, dtype)
    return rows.view(maps.shape)


def _tokens(maps: Tensor) -> Tensor:
    """[n, positions, c], with adjacent channels."""
    if maps.dtype not in DTYPES or maps.ndim != 4 or 0 in maps.shape[1:]:
        raise ValueError(f"maps must be float32, float16 or bfloat16 [n, c, h, w], not {maps.dtype} {list(maps.shape)}")
    tokens = maps.permute(0, 2, 3, 1).flatten(1, 2)
    return tokens if tokens.stride(2) == 1 else tokens.contiguous()


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, standardise: bool, least_variance: float, triton: bool) -> Tensor:
        with true_fp32(tokens.device):
            rows, statistics = implementation("layers", triton).forward(tokens, standardise, least_variance)
        ctx.save_for_backward(tokens, statistics)
        ctx.rest = standardise, triton
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        standardise, triton = ctx.rest
        with true_fp32(grad.device):
            found = implementation("layers", triton).gradient(grad.contiguous(), *ctx.saved_tensors, standardise)
        return found, None, None, None
