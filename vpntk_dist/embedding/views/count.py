"""The number of units in each class."""

from torch import Tensor

from vpntk_dist.embedding.views import Target, View, one_sided
from vpntk_kernels import mean_sums


class Count(View):
    dim = 1

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        ones = target.weights.new_ones(len(target.weights), 1)
        return mean_sums(ones, target.groups, target.weights, target.count, backend=target.backend)


PLUGIN = Count
