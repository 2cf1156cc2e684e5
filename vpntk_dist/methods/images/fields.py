"""Differentiable makers and changers of a picture's maps: dead leaves, smooth fields, warps and diffusion."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LEAVES = 20
#: A leaf's standard normal numbers: first for its shape, then for its colour.
_LEAF_PARTS = (6, 3)
#: Standard normal numbers for each picture.
LEAF_NOISE = LEAVES * sum(_LEAF_PARTS)
#: The k-th leaf's radius is about the first of these over k to the second, in halves of the side.
_LARGEST_RADIUS = 0.9
_SHRINKING = 0.7
#: The deviations of the logarithm of a leaf's radius, and of its angle about the picture's, in half turns.
_SIZE_SPREAD = 0.3
_ANGLE_SPREAD = 0.3
#: Added to the logarithm of how far a picture's angles scatter.
_USUAL_DISORDER = 0.5
#: How much a leaf is stretched by its own draw, and by the one that a picture's leaves share.
_OWN_STRETCH = 0.7
_COMMON_STRETCH = 0.5

#: The part of a difference between neighbours that one step of diffusion may move.
_FASTEST_FLOW = 0.35
#: For each spatial axis, the padding that turns flows between pixels into flows into them.
_PADDINGS = {2: (0, 0, 1, 1), 3: (1, 1)}
_TINY = 1e-12


def leaves(noise: Tensor, channels: int, side: int) -> Tensor:
    """Dead leaves: flat shapes that hide one another. They have the edges of photographs, and cost no privacy.

    Gives pictures [n, channels, side, side] of ellipses and bars, the large ones behind, from `noise` [n, LEAF_NOISE].
    """
    shape, colours = noise.view(-1, LEAVES, sum(_LEAF_PARTS), 1, 1).split(_LEAF_PARTS, 2)
    x, y, turn, common, size, stretch = shape.unbind(2)
    # A picture's leaves tend to lie alike, some pictures' more than others'.
    heading, disorder, common_stretch = common[:, :3].split(1, 1)
    angle = math.pi * (_uniform(heading) / 2 + _ANGLE_SPREAD * (disorder + _USUAL_DISORDER).exp() * turn)
    order = torch.arange(LEAVES, device=noise.device, dtype=noise.dtype)[:, None, None] + 1
    radius = _LARGEST_RADIUS * order**-_SHRINKING * (_SIZE_SPREAD * size).exp()
    aspect = (_OWN_STRETCH * stretch.abs() + _COMMON_STRETCH * common_stretch.clamp_min(0)).exp()

    axis = _pixel_centres(side, noise.device, noise.dtype)
    right = axis - _uniform(x)
    down = axis[:, None] - _uniform(y)
    across = right * angle.cos() + down * angle.sin()
    along = (down * angle.cos() - right * angle.sin()) / aspect.square()
    depth = radius / aspect.sqrt() - across.square_().addcmul_(along, along).sqrt_()
    cover = (depth * (side / 2) + 0.5).clamp_(0, 1)  # An edge is one pixel wide.
    picture = noise.new_zeros(len(noise), channels, side, side)
    for leaf in range(LEAVES):
        picture.lerp_(colours[:, leaf, :channels], cover[:, leaf, None])
    return picture


def smooth(grid: Tensor, side: int) -> Tensor:
    """Bilinear enlargement of [..., g, g], corner to corner."""
    places = torch.linspace(0, grid.shape[-1] - 1, side, device=grid.device)
    weights = (1 - (places[:, None] - torch.arange(grid.shape[-1], device=grid.device)).abs()).clamp_min(0)
    return weights @ grid @ weights.T


def warped(maps: Tensor, offsets: Tensor) -> Tensor:
    """Maps [n, c, s, s] moved by a grid of offsets [n, 2, g, g], in units of half their side."""
    side = maps.shape[-1]
    axis = _pixel_centres(side, maps.device)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1) + smooth(offsets, side).permute(0, 2, 3, 1)
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)


def flattened(maps: Tensor, rates: Tensor, edge: float, steps: int) -> Tensor:
    """Perona and Malik's diffusion of maps [n, c, s, s], at `rates` [n] in [0, 1].

    Neighbours draw together unless they differ by more than `edge` times the first channel's root mean square.
    """
    square_edge = edge**2 * maps[:, :1].square().mean((2, 3), keepdim=True) + _TINY
    rates = _FASTEST_FLOW * rates[:, None, None, None]
    for _ in range(steps):
        for axis, padding in _PADDINGS.items():
            slopes = maps.diff(dim=axis)
            flow = slopes * (rates / (1 + slopes.square().sum(1, keepdim=True) / square_edge).square())
            maps = maps + F.pad(flow, padding).diff(dim=axis)
    return maps


def _uniform(normal: Tensor) -> Tensor:
    """In (−1, 1)."""
    return (normal / math.sqrt(2)).erf()


def _pixel_centres(side: int, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """In (−1, 1)."""
    return (torch.arange(side, device=device, dtype=dtype) * 2 + 1) / side - 1
