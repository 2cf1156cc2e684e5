"""One picture from a few that are alike: their mean where their shapes agree, and the first of them elsewhere.

A plain mean shows every edge that only one picture has as a ghost. Sizes below are fractions of the side, so the
same rule serves pixels and an autoencoder's latents.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.engine.extractors import resize

#: Pictures are compared at this side.
SIDE = 64
#: The local correlations at which a companion starts to count, and counts in full.
_AGREEMENT = (0.35, 0.65)
#: Detail that the mean has weakened is raised by at most this.
_MOST_GAIN = 1.4


def nearest(images: Tensor, count: int) -> Tensor:
    """For each image [n, 3, s, s] in [0, 1], the `count` others most like it in outline and colour, centre first."""
    images = resize(images, SIDE // 2)
    edges = images.mean(1, keepdim=True) - blur(images.mean(1, keepdim=True), 1 / 16)
    edges = edges / (blur(edges.square(), 1 / 16) + 1e-3).sqrt()
    window = torch.hann_window(SIDE // 2, periodic=False).outer(torch.hann_window(SIDE // 2, periodic=False))
    rows = torch.cat([edges * window, 2 * images * window.sqrt()], 1).flatten(1)
    order = torch.cdist(rows, rows).fill_diagonal_(torch.inf).argsort(dim=1, stable=True)
    return order[:, torch.arange(count) % max(1, len(rows) - 1)]


def agreement(groups: Tensor, shares: Tensor) -> Tensor:
    """Weights [n, k, 1, SIDE, SIDE] for images [n, k, 3, s, s]. They sum to 1, and follow `shares` where all agree."""
    grey = resize(groups.flatten(0, 1), SIDE).mean(1, keepdim=True).unflatten(0, groups.shape[:2])
    edges = blur(grey, 1 / 90) - blur(grey, 1 / 21)
    energy = blur(edges.square(), 1 / 16)
    correlation = blur(edges * edges[:, :1], 1 / 16) / (energy * energy[:, :1] + 1e-8).sqrt()
    low, high = _AGREEMENT
    trust = ((correlation - low) / (high - low)).clamp(0, 1)
    trust[:, 0] = 1
    weights = blur(trust, 1 / 42) * shares[:, :, None, None, None]
    return weights / weights.sum(1, keepdim=True)


def mix(groups: Tensor, weights: Tensor) -> Tensor:
    """Maps [n, k, channels, s, s] as one each. The first gives the broad colours, so that no patch stands out."""
    side = groups.shape[-1]
    weights = F.interpolate(weights[:, :, 0], side, mode="bilinear", antialias=True)[:, :, None]
    broad = blur(groups, 1 / 13)
    fine = groups - blur(groups, max(1 / 128, 1 / side))
    detail = (weights * fine).sum(1)
    wanted, left = (
        blur(energy.mean(1, keepdim=True), 1 / 32) for energy in ((weights * fine.square()).sum(1), detail.square())
    )
    gain = (wanted / left.clamp_min(1e-12)).sqrt().clamp(1, _MOST_GAIN)
    return broad[:, 0] + (weights * (groups - broad - fine)).sum(1) + gain * detail


def blur(maps: Tensor, width: float) -> Tensor:
    """A Gaussian mean over the last two axes, whose deviation is `width` of the side."""
    places = torch.arange(maps.shape[-1], device=maps.device) / (width * maps.shape[-1])
    exponents = (places[:, None] - places).square() / 2
    kernel = exponents.neg().masked_fill(exponents > 8, -torch.inf).softmax(1).to(maps.dtype)
    return kernel @ maps @ kernel.T
