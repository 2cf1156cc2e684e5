"""Square images of different sizes, enlarged to one size in one batch."""

import torch
from torch import Tensor

from vpntk_kernels.backend import DTYPES, implementation, uses_triton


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
    resize = implementation("resize", uses_triton(backend, canvas.device))
    out = canvas.new_empty(canvas.shape, dtype=dtype)
    if out.numel():
        resize.stretch(canvas.contiguous(), sides.contiguous(), out)
    return out.permute(0, 3, 1, 2)
