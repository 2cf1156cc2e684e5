"""Fixed wavelet features: two orders of scattering at three scales and six angles.

Releases name these features, so every constant here is part of the stored format.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE, ANGLES = 32, 6
#: Below this, a wavelet's response counts as none. It is a quarter of a grey level.
QUIET = 1e-3
#: What photographs give, roughly, at the first order and at the second. Logarithms are taken relative to these.
TYPICAL = (0.012, 0.002)
#: How little each harmonic over the angles is expected to vary, beside the mean over them.
RARITY = (1.0, 2.0, 2.0, 6.0, 6.0, 8.0)


class Scattering(nn.Module):
    """Images [n, 1 or 3, any, any] in [0, 1] to rows [n, width], coarse coordinates first. It is differentiable."""

    filters: Tensor
    order: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.colour = channels == 3
        self.register_buffer("filters", _morlets(), persistent=False)
        self.pools = nn.ModuleDict({f"{a}_{b}": _Pool(a, b) for a, b in ((32, 16), (16, 8), (8, 4), (8, 2), (4, 2))})
        flat, angular = torch.eye(1), _harmonics() * torch.tensor([1.0] + [1.5] * (ANGLES - 1))[:, None]
        rarity = torch.tensor(RARITY)
        blocks = [_Block(8, flat * 0.2, torch.tensor([0.5]))]
        blocks += [_Block(side, angular * 0.05 * math.sqrt(8 / side), rarity) for side in (8, 8, 4)]
        blocks += [_Block(2, torch.kron(angular, angular) * 0.13, 4 * torch.kron(rarity, rarity))] * 3
        if self.colour:
            blocks += [_Block(4, torch.eye(2) * 2, torch.full((2,), 0.25))]
            blocks += [_Block(2, torch.block_diag(angular, angular) * 0.1, 2 * rarity.repeat(2))] * 2
        self.blocks = nn.ModuleList(blocks)
        self.register_buffer("order", torch.cat([b.rarity for b in blocks]).argsort(stable=True), persistent=False)
        self.width = len(self.order)

    def forward(self, images: Tensor) -> Tensor:
        images = images.float()
        if images.shape[-2:] != (SIDE, SIDE):
            images = F.interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)
        full = images.mean(1, keepdim=True)
        half = self._pooled(full, 16)
        quarter = self._pooled(half, 8)
        fine, middle = self._pooled(self._modulus(full), 16), self._pooled(self._modulus(half), 8)
        first = [self._pooled(fine, 8), middle, self._pooled(self._modulus(quarter), 4)]
        second = [self._pooled(self._modulus(maps, 2), 2) for maps in (fine, first[0], middle)]
        maps = [quarter - 0.5, *(_log(m, TYPICAL[0]) for m in first), *(_log(m, TYPICAL[1]) for m in second)]
        if self.colour:
            red, green, blue = images.expand(-1, 3, -1, -1).unbind(1)
            half = self._pooled(torch.stack([red - green, (red + green) / 2 - blue], 1), 16)
            quarter = self._pooled(half, 8)
            maps.append(self._pooled(quarter, 4))
            maps += [_log(self._pooled(self._modulus(m, 2), 2), 2 * TYPICAL[1]) for m in (half, quarter)]
        return torch.cat([block(m) for block, m in zip(self.blocks, maps, strict=True)], 1).index_select(1, self.order)

    def _modulus(self, maps: Tensor, stride: int = 1) -> Tensor:
        """Each map's response at each angle: [n, c, s, s] gives [n, c × ANGLES, s / stride, s / stride]."""
        padded = F.pad(maps, (2, 2, 2, 2), mode="replicate").flatten(0, 1)[:, None]
        real, imaginary = F.conv2d(padded, self.filters, stride=stride).chunk(2, 1)
        modulus = torch.addcmul(real.square().add_(1e-10), imaginary, imaginary).sqrt_()
        return modulus.reshape(-1, maps.shape[1] * ANGLES, *modulus.shape[2:])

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
        weights = F.normalize(weights * (weights > 1e-6), p=1, dim=0)
        # On small maps, one product over all positions is faster than one along each axis.
        self.at_once, self.target = source <= 8, target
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
        self.register_buffer("cosines", torch.kron(basis, basis).T * (frequencies + 1) ** 0.25, persistent=False)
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
    across, along = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    window = (-(across.square() + (0.6 * along).square()) / (2 * 0.85**2)).exp()
    window = window / window.sum((1, 2), keepdim=True)
    phase = 0.75 * math.pi * across
    real = window * (phase.cos() - (window * phase.cos()).sum((1, 2), keepdim=True))
    return torch.cat([real, window * phase.sin()])[:, None]


def _harmonics() -> Tensor:
    """The real Fourier basis over the angles, a row each."""
    turns = torch.arange(ANGLES) * 2 * math.pi / ANGLES
    waves = [wave(k * turns) for k in range(1, ANGLES // 2) for wave in (torch.cos, torch.sin)]
    return F.normalize(torch.stack([torch.ones(ANGLES), *waves, (ANGLES // 2 * turns).cos()]), dim=1)
