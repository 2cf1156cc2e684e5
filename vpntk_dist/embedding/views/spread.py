"""Where in the image a layout departs from its class's mean, beyond the leading directions. No entry is negative."""

import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.appearance.canvas import GRID, layout_side
from vpntk_dist.appearance.estimates import Estimates
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.spectrum import cosine_basis
from vpntk_dist.embedding.views import one_sided
from vpntk_dist.embedding.views.mean import Mean


class Spread(Mean):
    means: Tensor
    leading: Tensor
    basis: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, (GRID**2,), seed)
        self.shape = shape
        for name in ("means", "leading", "basis"):
            self.register_buffer(name, None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.means, self.leading = estimates.means.float(), estimates.leading.float()
        self.basis = cosine_basis(layout_side(earlier.recipe.size))

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        departures, side = signal - self.means[labels], len(self.basis)
        rest = departures - departures @ self.leading @ self.leading.T
        maps = self.basis.T @ rest.unflatten(1, (-1, side, side)) @ self.basis
        return F.adaptive_avg_pool2d(maps.square().sum(1), GRID).sqrt().flatten(1)


PLUGIN = Spread
