"""Fixed wavelet features: two orders of scattering at three scales and six angles.

Releases name these features, so every constant here is part of the stored format.
"""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_kernels import modulus, true_fp32

SIDE = 32
HALF = SIDE // 2
QUARTER = SIDE // 4
EIGHTH = SIDE // 8
#: The side of the coarsest maps.
COARSE = 2
#: The sides from which, and to which, maps are pooled.
POOLINGS = ((SIDE, HALF), (HALF, QUARTER), (QUARTER, EIGHTH), (QUARTER, COARSE), (EIGHTH, COARSE))
#: A pooling ignores positions whose weight is below this.
LEAST_WEIGHT = 1e-6
#: Cosine coefficients are raised by their squared frequency to this power.
DETAIL_POWER = 0.25
ANGLES = 6
GREY = 0.5
#: Below this, a wavelet's response counts as none. It is a quarter of a grey level.
QUIET = 1e-3
#: What photographs give, roughly, at the first order, at the second, and in colour. Logarithms are relative to these.
TYPICAL_FIRST = 0.012
TYPICAL_SECOND = 0.002
TYPICAL_COLOUR = 0.004
#: How little each harmonic over the angles is expected to vary, beside the mean over them.
RARITY = (1.0, 2.0, 2.0, 6.0, 6.0, 8.0)
#: Each kind of map is weighted so that all vary about as much. Harmonics count for more than the mean over the angles.
BRIGHTNESS_GAIN = 0.2
FIRST_GAIN = 0.05
SECOND_GAIN = 0.13
TINT_GAIN = 2
COLOUR_GAIN = 0.1
HARMONIC_GAIN = 1.5
#: How little each kind is expected to vary, beside the first order. Rows begin with the coordinates that vary most.
BRIGHTNESS_RARITY = 0.5
SECOND_RARITY = 4
TINT_RARITY = 0.25
COLOUR_RARITY = 2
#: A Morlet wavelet's deviation across its stripes in pixels, that over the one along them, and its radians a pixel.
WIDTH = 0.85
SLANT = 0.6
FREQUENCY = 0.75 * math.pi


class Scattering(nn.Module):
    """Images [n, 1 or 3, any, any] in [0, 1] to rows [n, width], coarse coordinates first. It is differentiable."""

    filters: Tensor
    order: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.colour = channels == 3
        self.register_buffer("filters", _morlets(), persistent=False)
        self.pools = nn.ModuleDict({f"{a}_{b}": _Pool(a, b) for a, b in POOLINGS})
        flat = torch.eye(1)
        angular = _harmonics() * torch.tensor([1.0] + [HARMONIC_GAIN] * (ANGLES - 1))[:, None]
        rarity = torch.tensor(RARITY)
        blocks = [_Block(QUARTER, flat * BRIGHTNESS_GAIN, torch.tensor([BRIGHTNESS_RARITY]))]
        for side in (QUARTER, QUARTER, EIGHTH):
            blocks.append(_Block(side, angular * FIRST_GAIN * math.sqrt(QUARTER / side), rarity))
        blocks += [
            _Block(COARSE, torch.kron(angular, angular) * SECOND_GAIN, SECOND_RARITY * torch.kron(rarity, rarity))
        ] * 3
        if self.colour:
            blocks += [_Block(EIGHTH, torch.eye(2) * TINT_GAIN, torch.full((2,), TINT_RARITY))]
            blocks += [
                _Block(COARSE, torch.block_diag(angular, angular) * COLOUR_GAIN, COLOUR_RARITY * rarity.repeat(2))
            ] * 2
        self.blocks = nn.ModuleList(blocks)
        self.register_buffer("order", torch.cat([b.rarity for b in blocks]).argsort(stable=True), persistent=False)
        self.width = len(self.order)

    def forward(self, images: Tensor, backend: str = "auto") -> Tensor:
        # A flat image's responses are small differences of large numbers, which TF32 or bf16 would drown.
        with nullcontext() if torch.compiler.is_compiling() else true_fp32(images.device):
            images = images.float()
            if images.shape[-2:] != (SIDE, SIDE):
                images = F.interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)
            maps = self._brightness_maps(images, backend) + (self._colour_maps(images, backend) if self.colour else [])
            rows = torch.cat([block(m) for block, m in zip(self.blocks, maps, strict=True)], 1)
            return rows.index_select(1, self.order)

    def _brightness_maps(self, images: Tensor, backend: str) -> list[Tensor]:
        full = images.mean(1, keepdim=True)
        half = self._pooled(full, HALF)
        quarter = self._pooled(half, QUARTER)
        fine = self._pooled(modulus(full, self.filters, backend=backend), HALF)
        middle = self._pooled(modulus(half, self.filters, backend=backend), QUARTER)
        first = [
            self._pooled(fine, QUARTER),
            middle,
            self._pooled(modulus(quarter, self.filters, backend=backend), EIGHTH),
        ]
        second = [self._coarse_modulus(maps, backend) for maps in (fine, first[0], middle)]
        return [quarter - GREY, *(_log(m, TYPICAL_FIRST) for m in first), *(_log(m, TYPICAL_SECOND) for m in second)]

    def _colour_maps(self, images: Tensor, backend: str) -> list[Tensor]:
        red, green, blue = images.expand(-1, 3, -1, -1).unbind(1)
        half = self._pooled(torch.stack([red - green, (red + green) / 2 - blue], 1), HALF)
        quarter = self._pooled(half, QUARTER)
        mean_colours = self._pooled(quarter, EIGHTH)
        return [mean_colours, *(_log(self._coarse_modulus(m, backend), TYPICAL_COLOUR) for m in (half, quarter))]

    def _coarse_modulus(self, maps: Tensor, backend: str) -> Tensor:
        """Each map's response at each angle, in each quarter of the image."""
        return self._pooled(modulus(maps, self.filters, stride=2, backend=backend), COARSE)

    def _pooled(self, maps: Tensor, side: int) -> Tensor:
        return self.pools[f"{maps.shape[-1]}_{side}"](maps)


class _Pool(nn.Module):
    """Gaussian averages, from one side down to another."""

    matrix: Tensor

    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        ratio = source / target
        distances = (torch.arange(source) + 0.5)[:, None] / ratio - (torch.arange(target) + 0.5)
        weights = (-2 * distances.square()).exp()
        weights = F.normalize(weights * (weights > LEAST_WEIGHT), p=1, dim=0)
        # On small maps, one product over all positions is faster than one along each axis.
        self.at_once = source <= QUARTER
        self.target = target
        self.register_buffer("matrix", torch.kron(weights, weights) if self.at_once else weights, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        if self.at_once:
            return (maps.flatten(2) @ self.matrix).unflatten(2, (self.target, self.target))
        return self.matrix.T @ (maps @ self.matrix)


class _Block(nn.Module):
    """Maps to their cosine coefficients, mixed over channels. Detail is raised, since it varies less."""

    cosines: Tensor
    mix: Tensor

    def __init__(self, side: int, mix: Tensor, rarity: Tensor) -> None:
        super().__init__()
        steps = torch.arange(side)
        basis = F.normalize((math.pi * steps[:, None] * (steps + 0.5) / side).cos(), dim=1)
        frequencies = (steps[:, None].square() + steps.square()).flatten()
        gains = (frequencies + 1) ** DETAIL_POWER
        self.register_buffer("cosines", torch.kron(basis, basis).T * gains, persistent=False)
        self.register_buffer("mix", mix, persistent=False)
        #: For each coordinate. These are exact in fp32, so every machine sorts them alike.
        self.rarity = (rarity[:, None] * (frequencies + 2)).flatten()

    def forward(self, maps: Tensor) -> Tensor:
        return (self.mix @ (maps.flatten(2) @ self.cosines)).flatten(1)


def _log(maps: Tensor, typical: float) -> Tensor:
    return ((maps + QUIET) / typical).log()


def _morlets() -> Tensor:
    """[2 × ANGLES, 1, 5, 5]: the real parts, which sum to zero, and then the imaginary parts."""
    y, x = torch.meshgrid(torch.arange(-2, 3), torch.arange(-2, 3), indexing="ij")
    angles = (torch.arange(ANGLES) * math.pi / ANGLES)[:, None, None]
    across = x * angles.cos() + y * angles.sin()
    along = y * angles.cos() - x * angles.sin()
    window = (-(across.square() + (SLANT * along).square()) / (2 * WIDTH**2)).exp()
    window = window / window.sum((1, 2), keepdim=True)
    phase = FREQUENCY * across
    real = window * (phase.cos() - (window * phase.cos()).sum((1, 2), keepdim=True))
    return torch.cat([real, window * phase.sin()])[:, None]


def _harmonics() -> Tensor:
    """The real Fourier basis over the angles, a row each."""
    turns = torch.arange(ANGLES) * 2 * math.pi / ANGLES
    waves = [wave(k * turns) for k in range(1, ANGLES // 2) for wave in (torch.cos, torch.sin)]
    return F.normalize(torch.stack([torch.ones(ANGLES), *waves, (ANGLES // 2 * turns).cos()]), dim=1)
