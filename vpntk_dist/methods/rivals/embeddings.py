"""The rivals that release one embedding of the pixels, and so are presets: DP-NTK, DP-MERF, DP-HP and PEARL."""

import math

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.engine.views import Target, View
from vpntk_dist.release.recipe import Preset, ViewSpec
from vpntk_kernels import mean_sums

# DP-NTK (Yang et al., 2023): the NTK of the pixels, for a network of width 800 with a LayerNorm.
_NTK_OPTIONS = {"grid": 64, "widths": [800], "outputs": 10, "layer_norm": True}
DP_NTK = Preset(lambda setup: [[ViewSpec("ntk", "ntk", 1, radius=1, options=_NTK_OPTIONS)]], prompt="convnet")


# DP-MERF (Harder et al., 2021): 10,000 random Fourier features of the pixels.
_MERF_OPTIONS = {"grid": 64, "frequencies": 5000, "variance": 0.165}
DP_MERF = Preset(lambda setup: [[ViewSpec("fourier", "fourier", 1, options=_MERF_OPTIONS)]], prompt="convnet")


# DP-HP (Vinaroz et al., 2022): Hermite features of each pixel, and of a few pairs of pixels.
_HP_OPTIONS = {"grid": 64, "order": 20, "variance": 0.15, "offset": 0.5}
_HP_VIEWS = [
    ViewSpec("sum", "hermite", 0.8, options=_HP_OPTIONS),
    ViewSpec("product", "hermite", 0.2, options={**_HP_OPTIONS, "pairs": 10}),
]
DP_HP = Preset(lambda setup: [_HP_VIEWS], prompt="convnet")


# PEARL (Liew et al., 2022): the characteristic function of the pixels, which a critic reweights during the fit.
_PEARL_OPTIONS = {"grid": 64, "frequencies": 1500, "variance": 0.165}
PEARL = Preset(lambda setup: [[ViewSpec("fourier", "fourier", 1, options=_PEARL_OPTIONS)]], prompt="critic")


class Fourier(View):
    """Random Fourier features of a Gaussian kernel: the characteristic function at public frequencies.

    Options: the number of `frequencies`, and the kernel's `variance` for each coordinate of a row.
    """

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


class Hermite(View):
    """Hermite polynomial features of a Gaussian kernel on single coordinates, or on pairs of them.

    By Mehler's formula, exp(−(x − y)² / 2σ²) = Σ φₖ(x)·φₖ(y), where ρ / (1 − ρ²) = 1 / 2σ² and

        φ₀ = (1 − ρ²)^¼ · exp(−ρx² / (1 + ρ))        φₖ₊₁ = √(2ρ / (k + 1))·x·φₖ − ρ·√(k / (k + 1))·φₖ₋₁

    Options: `order`, `variance` (σ²) and `offset`. With `pairs`, the product kernel on that many public pairs.
    """

    pairs: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        count = spec.options.get("pairs", 0)
        terms = spec.options["order"] + 1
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
