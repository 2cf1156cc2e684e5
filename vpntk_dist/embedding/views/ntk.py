"""The normalised parameter gradient of a fixed random ReLU network, of any signal."""

import math
from itertools import pairwise

from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.views import Target, View
from vpntk_kernels import Network, ntk_sums


class Ntk(View):
    """Options: `widths` of one or two hidden layers, `outputs` and `layer_norm`.

    Without a radius, rows are scaled to a mean square of 1. The gradient barely sees a row's scale, so prompts
    would otherwise drift in it. Weights are uniform in ±1/√inputs, as in `nn.Linear`.
    """

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        layers = list(enumerate(pairwise([self.width, *spec.options["widths"], spec.options.get("outputs", 1)])))
        self.network = Network(
            tuple(seeds.uniform((m, n), seed, spec.name, "weight", i) / math.sqrt(n) for i, (n, m) in layers),
            tuple(seeds.uniform((m,), seed, spec.name, "bias", i) / math.sqrt(n) for i, (n, m) in layers),
            spec.options.get("layer_norm", False),
        )
        self.dim = self.network.dim

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        x = self.scaled(rows) * (math.sqrt(self.width) if self.spec.radius is None else 1)
        options = {"backend": target.backend, "surrogate": target.surrogate}
        return ntk_sums(x.to(target.dtype), target.groups, target.weights, self.network, target.count, **options)  # type: ignore[arg-type]


PLUGIN = Ntk
