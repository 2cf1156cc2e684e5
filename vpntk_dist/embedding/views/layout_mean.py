"""Layouts less their centre, weighted so that the noise falls where it hides the least of the classes' differences."""

from torch import Tensor

from vpntk_dist.appearance.estimates import Estimates
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.views.mean import Mean


class LayoutMean(Mean):
    chosen: Tensor
    matrix: Tensor
    factors: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        for name in ("chosen", "matrix", "factors"):
            self.register_buffer(name, None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        (matrix, factors), self.chosen = estimates.focus, estimates.chosen
        self.centre, self.matrix = estimates.centre.float(), matrix.float()
        self.factors = (factors / estimates.focused_radius).float()

    def scaled(self, rows: Tensor) -> Tensor:
        assert self.centre is not None
        rows = rows - self.centre
        return rows.index_copy(1, self.chosen, rows.index_select(1, self.chosen) @ self.matrix) * self.factors


PLUGIN = LayoutMean
