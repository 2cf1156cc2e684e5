"""One site's class Gaussians, as a map from white noise to layouts and traits."""

from typing import Self

import torch
from torch import Tensor, nn

from vpntk_dist.methods.images.canvas import GRID
from vpntk_dist.methods.images.estimates import DISTANCE_SPREAD, Estimates


class Gaussians(nn.Module):
    """Every root is symmetric, so it changes its input as little as it can: edges in the noise stay edges."""

    means: Tensor
    chosen: Tensor
    #: [d, d]: a principal direction of the chosen coefficients in each column.
    directions: Tensor
    #: Along each direction. For the leading ones, these are the units of the classes' own coordinates.
    deviations: Tensor
    #: Of the coefficients that are not chosen.
    amplitudes: Tensor
    #: The logarithm of where each class varies, [classes, GRID²].
    spread: Tensor
    offsets: Tensor
    roots: Tensor

    def __init__(self, classes: int, width: int, traits: int, chosen: int, leading: int) -> None:
        super().__init__()
        self.traits, self.leading, own = traits, leading, traits + 1 + leading
        shapes = {"means": (classes, width), "directions": (chosen, chosen), "deviations": (chosen,)}
        shapes |= {"amplitudes": (width,), "offsets": (classes, own), "roots": (classes, own, own)}
        shapes |= {"spread": (classes, GRID**2)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("chosen", torch.zeros(chosen, dtype=torch.int64))

    def read(self, estimates: Estimates) -> Self:
        (deviations, directions), (offsets, roots) = estimates.principal, estimates.gaussians
        self.chosen.copy_(estimates.chosen)
        self.means.copy_(estimates.means)
        self.directions.copy_(directions)
        self.deviations.copy_(estimates.radius * torch.cat([estimates.scales, deviations[self.leading :]]))
        self.amplitudes.copy_(estimates.radius * estimates.amplitudes.index_fill(0, estimates.chosen, 0))
        self.offsets.copy_(offsets)
        self.offsets[:, : self.traits] += estimates.traits
        self.roots.copy_(roots)
        self.spread.copy_(estimates.spread.log())
        return self

    def forward(self, labels: Tensor, own: Tensor, white: Tensor) -> list[Tensor]:
        """From noise [n, traits + 1] and [n, width]: traits, the layout's leading part, its rest, and the spread."""
        k, turned = self.leading, white.index_select(1, self.chosen) @ self.directions
        drawn = self.offsets[labels] + (self.roots[labels] @ torch.cat([own, turned[:, :k]], 1)[:, :, None])[:, :, 0]
        traits, distance, leading = drawn.split([self.traits, 1, k], 1)
        distance, back = (DISTANCE_SPREAD * distance).exp(), (self.directions * self.deviations).T
        main = self.means[labels].index_add(1, self.chosen, distance * leading @ back[:k])
        rest = (white * self.amplitudes).index_add(1, self.chosen, turned[:, k:] @ back[k:])
        return [traits, main, distance * rest, self.spread[labels]]
