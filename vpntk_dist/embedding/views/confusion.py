"""For each class, how many of its units the finished teacher puts into each class."""

import torch
from torch import Tensor

from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.views import Target, View, one_sided
from vpntk_dist.teacher.descent import descend, log_prior
from vpntk_kernels import mean_sums


class Confusion(View):
    head: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = spec.options["classes"]
        self.register_buffer("head", None)

    def adapt(self, earlier: Release) -> None:
        self.head = descend(earlier, self.width).finished(log_prior(earlier)).float()

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        votes = (rows @ self.head.T).argmax(1, keepdim=True) == torch.arange(self.dim, device=rows.device)
        return mean_sums(votes.float(), target.groups, target.weights, target.count, backend=target.backend)


PLUGIN = Confusion
