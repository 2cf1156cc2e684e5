"""What is done to images before any sum: enlarging them to one size, and the modulus of their complex wavelets."""

import torch
from torch import Tensor

from vpntk_kernels.backend import DTYPES, implementation, uses_triton
from vpntk_kernels.pixels import twin
from vpntk_kernels.rounding import true_fp32


def stretch(canvas: Tensor, sides: Tensor, dtype: torch.dtype, *, backend: str = "auto") -> Tensor:
    """Turn uint8 `canvas` [n, size, size, 3] into channels-last images [n, 3, size, size] in [0, 1].

    Image i fills the top-left square of side `sides[i]` (int32) of its canvas, and the rest has no effect. It is
    enlarged bilinearly, as with `align_corners=False`. A side of `size` gives exactly canvas / 255, and a side of 0
    gives zeros. Sides are clamped to that range.
    """
    if canvas.dtype != torch.uint8 or canvas.ndim != 4 or canvas.shape[2:] != (canvas.shape[1], 3):
        raise ValueError(f"canvas must be uint8 [n, size, size, 3], not {canvas.dtype} {list(canvas.shape)}")
    if sides.dtype != torch.int32 or sides.shape != canvas.shape[:1] or sides.device != canvas.device:
        raise ValueError(f"sides must be int32 of shape [{len(canvas)}] on {canvas.device}")
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    pixels = implementation("pixels", uses_triton(backend, canvas.device))
    out = canvas.new_empty(canvas.shape, dtype=dtype)
    if out.numel():
        pixels.stretch(canvas.contiguous(), sides.contiguous(), out)
    return out.permute(0, 3, 1, 2)


def modulus(maps: Tensor, filters: Tensor, stride: int = 1, *, backend: str = "auto") -> Tensor:
    """|map ∗ filter| for fp32 `maps` [n, c, s, s], as [n, c × angles, s / stride, s / stride]. Edges are repeated.

    `filters` [2 × angles, 1, k, k] holds the real parts and then the imaginary parts, and k is odd. A flat map's
    response cancels, so the products are in true fp32 whatever cuDNN and autocast are told. Where a gradient is
    needed, or under `torch.compile` and `torch.export`, the twin runs.
    """
    if torch.compiler.is_compiling():
        return twin.modulus(maps, filters, stride)
    if maps.dtype != torch.float32 or maps.ndim != 4 or maps.shape[2] != maps.shape[3]:
        raise ValueError(f"maps must be float32 [n, c, s, s], not {maps.dtype} {list(maps.shape)}")
    if filters.ndim != 4 or len(filters) % 2 or filters.shape[1:3] != (1, filters.shape[3]) or not filters.shape[3] % 2:
        raise ValueError(f"filters must be [2 × angles, 1, k, k] with k odd, not {list(filters.shape)}")
    needs_gradient = (maps.requires_grad or filters.requires_grad) and torch.is_grad_enabled()
    triton = uses_triton(backend, maps.device) and not needs_gradient and maps.numel() > 0
    with true_fp32(maps.device):
        return implementation("pixels", triton).modulus(maps, filters.to(maps), stride)
