"""Layouts less their first released centre, in units of their usual distance from it."""

from torch import Tensor

from vpntk_dist.appearance.estimates import Estimates
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.views.mean import Mean


class LayoutOffset(Mean):
    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.centre, self.radius = estimates.rough_centre.float(), estimates.radius

    def scaled(self, rows: Tensor) -> Tensor:
        assert self.centre is not None
        return (rows - self.centre) / self.radius


PLUGIN = LayoutOffset
