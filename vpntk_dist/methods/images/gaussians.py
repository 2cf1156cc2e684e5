"""One site's class Gaussians, as a map from white noise to layouts and traits."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from vpntk_dist.methods.images.canvas import GRID
from vpntk_dist.methods.images.estimates import DISTANCE_SPREAD, Estimates


class Drawn(NamedTuple):
    traits: Tensor
    #: The class's mean layout, with the departure along the leading directions.
    main: Tensor
    #: The departure in all other directions.
    rest: Tensor
    #: The logarithm of how strong that is in each place, [n, GRID²].
    spread: Tensor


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
    #: The mean of each class's own coordinates, and the root of their covariance.
    offsets: Tensor
    roots: Tensor

    def __init__(self, classes: int, width: int, traits: int, chosen: int, leading: int) -> None:
        super().__init__()
        self.traits = traits
        self.leading = leading
        own = traits + 1 + leading
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("directions", torch.zeros(chosen, chosen))
        self.register_buffer("deviations", torch.zeros(chosen))
        self.register_buffer("amplitudes", torch.zeros(width))
        self.register_buffer("offsets", torch.zeros(classes, own))
        self.register_buffer("roots", torch.zeros(classes, own, own))
        self.register_buffer("spread", torch.zeros(classes, GRID**2))
        self.register_buffer("chosen", torch.zeros(chosen, dtype=torch.int64))

    def read(self, estimates: Estimates) -> Self:
        trailing = estimates.principal.deviations[self.leading :]
        self.chosen.copy_(estimates.chosen)
        self.means.copy_(estimates.means)
        self.directions.copy_(estimates.principal.directions)
        self.deviations.copy_(estimates.radius * torch.cat([estimates.scales, trailing]))
        self.amplitudes.copy_(estimates.radius * estimates.amplitudes.index_fill(0, estimates.chosen, 0))
        self.offsets.copy_(estimates.gaussians.means)
        self.offsets[:, : self.traits] += estimates.traits
        self.roots.copy_(estimates.gaussians.roots)
        self.spread.copy_(estimates.spread.log())
        return self

    def forward(self, labels: Tensor, own: Tensor, white: Tensor) -> Drawn:
        """From standard normal noise: `own` [n, traits + 1], and `white` [n, width]."""
        first = slice(self.leading)
        others = slice(self.leading, None)
        turned = white.index_select(1, self.chosen) @ self.directions
        noise = torch.cat([own, turned[:, first]], 1)
        coordinates = self.offsets[labels] + (self.roots[labels] @ noise[:, :, None])[:, :, 0]
        traits, log_distance, leading = coordinates.split([self.traits, 1, self.leading], 1)
        distance = (DISTANCE_SPREAD * log_distance).exp()
        back = (self.directions * self.deviations).T
        main = self.means[labels]
        main[:, self.chosen] += distance * leading @ back[first]
        rest = white * self.amplitudes
        rest[:, self.chosen] += turned[:, others] @ back[others]
        return Drawn(traits, main, distance * rest, self.spread[labels])
