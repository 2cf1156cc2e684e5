"""Resizing images. For a descent it is a matrix along each axis, so that an image x becomes `rows @ x @ columns.T`.

The backward pass is then two more products. That of `interpolate` or `grid_sample` adds with atomics on a GPU, which
is slow and does not repeat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.release.recipe import BICUBIC, BILINEAR
from vpntk_kernels import stretch

#: The parameter of Keys' cubic: as Pillow enlarges, and as PyTorch samples a grid, which blurs less.
_ENLARGING = -0.5
_SAMPLING = -0.75


def resize(images: Tensor, side: int, enlarging: str = BILINEAR) -> Tensor:
    """Of images in [0, 1]. Reducing is always bilinear, and antialiased."""
    if images.shape[-2:] == (side, side):
        return images
    resized = _interpolated(images.float(), images.shape[-1], (side, side), enlarging)
    return resized.clamp(0, 1) if enlarging == BICUBIC else resized


def enlarged_in_bytes(images: Tensor, side: int, enlarging: str) -> Tensor:
    """As Pillow enlarges: across and then down, rounded after each. A network notices that rounding in flat areas."""
    before = images.shape[-1]
    if before == side:
        return images
    for shape in ((before, side), (side, side)):
        images = _in_bytes(_interpolated(images, before, shape, enlarging))
    return images


def _in_bytes(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round() / 255


def resizing(before: int, after: int, enlarging: str = BILINEAR) -> Tensor:
    """[after, before]: what `resize` does along one axis."""
    return _interpolated(torch.eye(before)[None, None], before, (after, before), enlarging)[0, 0]


def _interpolated(images: Tensor, before: int, shape: tuple[int, int], enlarging: str) -> Tensor:
    mode = enlarging if before < max(shape) else BILINEAR
    # Only with `antialias` is PyTorch's cubic that of Pillow.
    return F.interpolate(images, shape, mode=mode, antialias=before > min(shape) or mode == BICUBIC)


def filled(canvas: Tensor, sides: Tensor, enlarging: str, backend: str = "auto") -> Tensor:
    """As `vpntk_kernels.stretch`: each image, in the top-left square of its canvas, is enlarged to fill that."""
    if enlarging == BILINEAR:
        return stretch(canvas, sides, torch.float32, backend=backend)
    size = canvas.shape[1]
    pixels = torch.arange(size, device=canvas.device)
    places = (pixels + 0.5) * (sides[:, None] / size) - 0.5
    weights = _cubic(places, size, _ENLARGING) * (pixels < sides[:, None, None])
    weights = (weights / weights.sum(2, keepdim=True)).nan_to_num()[:, None]
    widened = _in_bytes(canvas.permute(0, 3, 1, 2) / 255 @ weights.mT)
    return _in_bytes(weights @ widened)


def moving(side: int, zoom: Tensor, shifts: Tensor) -> Tensor:
    """[len(shifts), side, side]: a zoom about the middle, and a shift by a part of the side. The edges reflect."""
    last = side - 1
    places = (torch.arange(side, device=zoom.device) - last / 2) * zoom + last / 2 + side * shifts[:, None]
    weights = _cubic(last - (last - places.abs()).abs(), side, _SAMPLING)
    return weights / weights.sum(2, keepdim=True)


def _cubic(places: Tensor, side: int, parameter: float) -> Tensor:
    """[n, places, side]: each pixel's weight at each place."""
    distances = (places[:, :, None] - torch.arange(side, device=places.device)).abs()
    near = ((parameter + 2) * distances - (parameter + 3)) * distances.square() + 1
    far = parameter * (distances - 1) * (distances - 2).clamp_max(0).square()
    return torch.where(distances < 1, near, far)


def resampled(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """One product takes all images' rows at once. The other is batched, and transposes nothing."""
    narrowed = (images @ columns.T).flatten(0, 1)
    return torch.bmm(rows.expand(len(narrowed), -1, -1), narrowed).unflatten(0, images.shape[:2])
