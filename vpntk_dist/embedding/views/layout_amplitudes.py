"""How far each coefficient of a layout lies from the released centre. No entry is negative."""

from torch import Tensor

from vpntk_dist.embedding.views import one_sided, unit
from vpntk_dist.embedding.views.layout_offset import LayoutOffset


class LayoutAmplitudes(LayoutOffset):
    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def scaled(self, rows: Tensor) -> Tensor:
        return unit(super().scaled(rows)).abs()


PLUGIN = LayoutAmplitudes
