"""Random Fourier features of a Gaussian kernel: the characteristic function at public frequencies."""

import math

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.views import Target, View
from vpntk_kernels import mean_sums


class Fourier(View):
    """Options: the number of `frequencies`, and the kernel's `variance` for each coordinate of a row."""

    #: [frequencies, width], standard normal.
    frequencies: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.register_buffer("frequencies", seeds.normal((spec.options["frequencies"], self.width), seed, spec.name))
        self.dim = 2 * len(self.frequencies)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        angles = rows.float() @ self.frequencies.T / math.sqrt(self.spec.options["variance"] * self.width)
        features = torch.cat([angles.cos(), angles.sin()], 1) / math.sqrt(len(self.frequencies))
        return mean_sums(features, target.groups, target.weights, target.count, backend=target.backend)


PLUGIN = Fourier
