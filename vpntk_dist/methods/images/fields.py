"""Differentiable changes to a picture's maps: smooth fields, warps and diffusion."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def smooth(grid: Tensor, side: int) -> Tensor:
    """Bilinear enlargement of [..., g, g], corner to corner."""
    places = torch.linspace(0, grid.shape[-1] - 1, side, device=grid.device)
    weights = (1 - (places[:, None] - torch.arange(grid.shape[-1], device=grid.device)).abs()).clamp_min(0)
    return weights @ grid @ weights.T


def warped(maps: Tensor, offsets: Tensor) -> Tensor:
    """Maps [n, c, s, s] moved by a grid of offsets [n, 2, g, g], in units of half their side."""
    side = maps.shape[-1]
    axis = (torch.arange(side, device=maps.device) * 2 + 1) / side - 1
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1) + smooth(offsets, side).permute(0, 2, 3, 1)
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)


def flattened(maps: Tensor, rates: Tensor, edge: float, steps: int) -> Tensor:
    """Perona and Malik's diffusion of maps [n, c, s, s], at `rates` [n] in [0, 1].

    Neighbours draw together unless they differ by more than `edge` times the first channel's root mean square.
    """
    scale, rates = edge**2 * maps[:, :1].square().mean((2, 3), keepdim=True) + 1e-12, 0.35 * rates[:, None, None, None]
    for _ in range(steps):
        for axis, padding in ((2, (0, 0, 1, 1)), (3, (1, 1))):
            slopes = maps.diff(dim=axis)
            flow = slopes * (rates / (1 + slopes.square().sum(1, keepdim=True) / scale).square())
            maps = maps + F.pad(flow, padding).diff(dim=axis)
    return maps


# Dead leaves: flat shapes that hide one another. They have the edges of photographs, and cost no privacy.
LEAVES = 20
#: Standard normal numbers for each picture.
LEAF_NOISE = LEAVES * 9


def leaves(noise: Tensor, channels: int, side: int) -> Tensor:
    """Pictures [n, channels, side, side] of ellipses and bars, the large ones behind, from `noise` [n, LEAF_NOISE]."""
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
