"""Hermite polynomial features of a Gaussian kernel on single coordinates, or on pairs of them.

By Mehler's formula, exp(−(x − y)² / 2σ²) = Σ φₖ(x)·φₖ(y), where ρ / (1 − ρ²) = 1 / 2σ² and

    φ₀ = (1 − ρ²)^¼ · exp(−ρx² / (1 + ρ))        φₖ₊₁ = √(2ρ / (k + 1))·x·φₖ − ρ·√(k / (k + 1))·φₖ₋₁
"""

import math

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.views import Target, View
from vpntk_kernels import mean_sums


class Hermite(View):
    """Options: `order`, `variance` (σ²) and `offset`. With `pairs`, the product kernel on that many public pairs."""

    pairs: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        count, terms = spec.options.get("pairs", 0), spec.options["order"] + 1
        places = (seeds.uniform((2, count), seed, spec.name).double() + 1) / 2 * self.width
        self.register_buffer("pairs", places.long())
        self.dim = count * terms**2 if count else self.width * terms

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        options = self.spec.options
        x = rows.float() - options["offset"]
        if self.pairs.numel():
            first, second = (hermite(x[:, side], options["order"], options["variance"]) for side in self.pairs)
            features = first[:, :, None] * second[:, None]
        else:
            features = hermite(x, options["order"], options["variance"])
        features = features.flatten(1) / math.sqrt(features.shape[-1])
        return mean_sums(features, target.groups, target.weights, target.count, backend=target.backend)


def hermite(x: Tensor, order: int, variance: float) -> Tensor:
    """φ₀ to φ_order of each entry of `x` [n, d], as [n, order + 1, d]."""
    rho = math.hypot(variance, 1) - variance
    terms = [torch.zeros_like(x), (1 - rho**2) ** 0.25 * torch.exp(-rho / (1 + rho) * x.square())]
    for k in range(order):
        earlier = terms[-2] * (-rho * math.sqrt(k / (k + 1)))
        terms.append(torch.addcmul(earlier, x, terms[-1], value=math.sqrt(2 * rho / (k + 1))))
    return torch.stack(terms[1:], 1)


PLUGIN = Hermite
