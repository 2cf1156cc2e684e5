"""Resizing, zooming and shifting as matrices along one axis, so that an image x becomes `rows @ x @ columns.T`.

The backward pass is then two more products. That of `interpolate` or `grid_sample` adds with atomics on a GPU, which
is slow and does not repeat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

#: The parameter of Keys' cubic, as in PyTorch's bicubic mode.
_CUBIC = -0.75


def resizing(before: int, after: int, mode: str = "bilinear") -> Tensor:
    """[after, before]. In bilinear mode it does what `resize` does to a private image on its way to an extractor."""
    return F.interpolate(torch.eye(before)[None, None], (after, before), mode=mode, antialias=after < before)[0, 0]


def moving(side: int, zoom: Tensor, shifts: Tensor) -> Tensor:
    """[len(shifts), side, side]: a zoom about the middle, and a shift by a part of the side. The edges reflect."""
    pixels = torch.arange(side, device=zoom.device)
    last = side - 1
    places = (pixels - last / 2) * zoom + last / 2 + side * shifts[:, None]
    places = last - (last - places.abs()).abs()
    distances = (places[:, :, None] - pixels).abs()
    near = ((_CUBIC + 2) * distances - (_CUBIC + 3)) * distances.square() + 1
    far = _CUBIC * (distances - 1) * (distances - 2).clamp_max(0).square()
    weights = torch.where(distances < 1, near, far)
    return weights / weights.sum(2, keepdim=True)


def resampled(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """One product takes all images' rows at once. The other is batched, and transposes nothing."""
    narrowed = (images @ columns.T).flatten(0, 1)
    return torch.bmm(rows.expand(len(narrowed), -1, -1), narrowed).unflatten(0, images.shape[:2])
