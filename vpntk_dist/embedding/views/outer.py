"""Second moments: the clipped row's outer product with itself, as a packed triangle."""

from torch import Tensor

from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.views import Target, View, one_sided
from vpntk_kernels import outer_sums


class Outer(View):
    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = self.width * (self.width + 1) // 2

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        return outer_sums(self.scaled(rows), target.groups, target.weights, target.count, backend=target.backend)


PLUGIN = Outer
