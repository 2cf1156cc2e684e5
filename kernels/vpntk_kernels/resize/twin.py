"""Bilinear enlargement of each canvas's top-left square, in PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def stretch(canvas: Tensor, sides: Tensor, out: Tensor) -> None:
    """Fill `out` [n, size, size, 3]. One image at a time keeps a CPU's temporaries in its cache."""
    size = canvas.shape[1]
    for image, side, target in zip(canvas, sides.clamp(0, size).tolist(), out, strict=True):
        if side == 0:
            target.zero_()
            continue
        pixels = image[:side, :side].float()
        if side < size:
            enlarged = interpolate(pixels[None].permute(0, 3, 1, 2), (size, size), mode="bilinear", align_corners=False)
            pixels = enlarged[0].permute(1, 2, 0).clamp_max_(255)
        torch.div(pixels, 255, out=target)
