"""Dead leaves: flat shapes that hide one another. They have the edges of photographs, and cost no privacy."""

import math

import torch
from torch import Tensor

LEAVES = 20
#: Standard normal numbers for each picture.
NOISE = LEAVES * 9


def leaves(noise: Tensor, channels: int, side: int) -> Tensor:
    """Pictures [n, channels, side, side] of ellipses and bars, the large ones behind, from `noise` [n, NOISE]."""
    shape, colours = noise.view(-1, LEAVES, 9, 1, 1).split([6, 3], 2)
    x, y, turn, common, size, stretch = shape.unbind(2)
    # A picture's leaves tend to lie alike, some pictures' more than others'.
    angle = math.pi * ((common[:, :1] / math.sqrt(2)).erf() / 2 + 0.3 * (common[:, 1:2] + 0.5).exp() * turn)
    radius = (
        0.9
        * (torch.arange(LEAVES, device=noise.device, dtype=noise.dtype)[:, None, None] + 1) ** -0.7
        * (0.3 * size).exp()
    )
    aspect = (0.7 * stretch.abs() + 0.5 * common[:, 2:3].clamp_min(0)).exp()
    axis = (torch.arange(side, device=noise.device, dtype=noise.dtype) * 2 + 1) / side - 1
    x, y = axis - (x / math.sqrt(2)).erf(), axis[:, None] - (y / math.sqrt(2)).erf()
    cos, sin, narrow = angle.cos(), angle.sin(), radius / aspect.sqrt()
    across, along = x * cos + y * sin, (y * cos - x * sin) / aspect.square()
    cover = ((narrow - across.square_().addcmul_(along, along).sqrt_()) * (side / 2) + 0.5).clamp_(0, 1)
    picture = noise.new_zeros(len(noise), channels, side, side)
    for leaf in range(LEAVES):
        picture.lerp_(colours[:, leaf, :channels], cover[:, leaf, None])
    return picture
