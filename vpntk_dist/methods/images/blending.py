"""One picture from a few that are alike: their mean where their shapes agree, and the first of them elsewhere.

A simple mean shows every edge that only one picture has as a ghost. Widths below are fractions of the side.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.engine.resampling import resize

#: Pictures are compared at this side.
SIDE = 64
#: Edges are what lies between these two blurs.
_EDGE_WIDTHS = (1 / 90, 1 / 21)
#: The neighbourhood within which edges are compared.
_NEIGHBOURHOOD = 1 / 16
#: The local correlations at which a companion starts to count, and counts in full.
_AGREEMENT = (0.35, 0.65)
#: The blur that hides the seams between pictures.
_SEAM = 1 / 42
#: What is broader than the first is the first picture's. What is finer than the second is detail.
_BROAD = 1 / 13
_FINE = 1 / 128
#: Detail that the mean has weakened is measured over this width, and raised by at most `_MOST_GAIN`.
_DETAIL_NEIGHBOURHOOD = 1 / 32
_MOST_GAIN = 1.4
#: In the search for like pictures: the weight of colour beside outline, and the energy below which an area is flat.
_COLOUR_WEIGHT = 2
_FLAT_ENERGY = 1e-3
#: A blur ends at this many deviations.
_BLUR_REACH = 4


def nearest(images: Tensor, count: int) -> Tensor:
    """For each image [n, 3, s, s] in [0, 1], the `count` others most like it in outline and colour, centre first."""
    images = resize(images, SIDE // 2)
    grey = images.mean(1, keepdim=True)
    edges = grey - blur(grey, _NEIGHBOURHOOD)
    edges = edges / (blur(edges.square(), _NEIGHBOURHOOD) + _FLAT_ENERGY).sqrt()
    taper = torch.hann_window(SIDE // 2, periodic=False)
    window = taper.outer(taper)
    rows = torch.cat([edges * window, _COLOUR_WEIGHT * images * window.sqrt()], 1).flatten(1)
    order = torch.cdist(rows, rows).fill_diagonal_(torch.inf).argsort(dim=1, stable=True)
    return order[:, torch.arange(count) % max(1, len(rows) - 1)]


def agreement(groups: Tensor, shares: Tensor) -> Tensor:
    """Weights [n, k, 1, SIDE, SIDE] for images [n, k, 3, s, s]. They sum to 1, and follow `shares` where all agree."""
    grey = resize(groups.flatten(0, 1), SIDE).mean(1, keepdim=True).unflatten(0, groups.shape[:2])
    narrow, wide = _EDGE_WIDTHS
    edges = blur(grey, narrow) - blur(grey, wide)
    energy = blur(edges.square(), _NEIGHBOURHOOD)
    correlation = blur(edges * edges[:, :1], _NEIGHBOURHOOD) / (energy * energy[:, :1] + 1e-8).sqrt()
    low, high = _AGREEMENT
    trust = ((correlation - low) / (high - low)).clamp(0, 1)
    trust[:, 0] = 1
    weights = blur(trust, _SEAM) * shares[:, :, None, None, None]
    return weights / weights.sum(1, keepdim=True)


def mix(groups: Tensor, weights: Tensor) -> Tensor:
    """Maps [n, k, channels, s, s] as one each. The first gives the broad colours, so that no patch stands out."""
    side = groups.shape[-1]
    weights = F.interpolate(weights[:, :, 0], side, mode="bilinear", antialias=True)[:, :, None]
    broad = blur(groups, _BROAD)
    fine = groups - blur(groups, max(_FINE, 1 / side))
    middle = (weights * (groups - broad - fine)).sum(1)
    detail = (weights * fine).sum(1)
    wanted = _local_energy((weights * fine.square()).sum(1))
    left = _local_energy(detail.square())
    gain = (wanted / left.clamp_min(1e-12)).sqrt().clamp(1, _MOST_GAIN)
    return broad[:, 0] + middle + gain * detail


def blur(maps: Tensor, width: float) -> Tensor:
    """A Gaussian mean over the last two axes, whose deviation is `width` of the side."""
    places = torch.arange(maps.shape[-1], device=maps.device) / (width * maps.shape[-1])
    exponents = (places[:, None] - places).square() / 2
    kernel = exponents.neg().masked_fill(exponents > _BLUR_REACH**2 / 2, -torch.inf).softmax(1).to(maps.dtype)
    return kernel @ maps @ kernel.T


def _local_energy(squares: Tensor) -> Tensor:
    return blur(squares.mean(1, keepdim=True), _DETAIL_NEIGHBOURHOOD)
