"""Features to unit rows in which the noise does the least harm: centred, and with their largest directions reduced."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.classifier.rounds import Design, Part
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer


class Standardiser(nn.Module):
    centres: Tensor
    whitening: Tensor

    def __init__(self, width: int, part: Part) -> None:
        super().__init__()
        self.part = part
        self.register_buffer("centres", torch.zeros(len(part.means), width))
        # It acts on the first coordinates alone.
        self.register_buffer("whitening", torch.eye(min(width, part.leading or width) if part.outer else 0))

    def read(self, release: Release) -> None:
        self.centres = torch.stack([_centre(release, view) for view in self.part.means]).float()
        if self.part.outer:
            self.whitening = _whitening(release, self.part.outer).float()

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        for centre in self.centres:
            rows = F.normalize(rows, dim=1) - centre
        return F.normalize(self.whitened(rows), dim=1)

    def whitened(self, rows: Tensor) -> Tensor:
        leading = len(self.whitening)
        return torch.cat([rows[:, :leading] @ self.whitening, rows[:, leading:]], 1) if leading else rows


def _centre(release: Release, view: str) -> Tensor:
    """A noisy mean, shrunk in bands that double in length. Noise would shift all rows alike, and use up their norm."""
    mean, noise = release.mean(view)
    width = mean.shape[1]
    bands = mean[0].tensor_split([2**power for power in range(3, (width // 2).bit_length())])
    # The most energy that noise alone is likely to put into a band.
    chance = [float(noise) ** 2 * (len(band) + 2 * math.sqrt(2 * len(band))) for band in bands]
    centre = torch.cat([b * (1 - c / b.square().sum()).clamp_min(0) for b, c in zip(bands, chance, strict=True)])
    return centre / centre.norm().clamp_min(1)


def _whitening(release: Release, view: str) -> Tensor:
    """A symmetric matrix that brings each direction that stands above the noise down to the noise's level."""
    second, noise = release.mean(view)
    values, vectors = torch.linalg.eigh(unpack_outer(second[0]))
    # Noise alone gives eigenvalues up to 2·reach, and shows a true value v > reach as v + reach² / v.
    reach = float(noise) * math.sqrt(len(values) / 2)
    values = (values + (values.clamp_min(0).square() - 4 * reach**2).clamp_min(0).sqrt()) / 2
    floor = max(reach, 1 / len(values))
    return vectors * (floor / values.clamp_min(floor)).sqrt() @ vectors.T


class Rows(nn.Module):
    def __init__(self, design: Design, widths: Sequence[int]) -> None:
        super().__init__()
        self.constant = design.schedule.constant
        self.widths = list(widths)
        self.scales = [math.sqrt(part.weight * (1 - self.constant**2)) for part in design.parts]
        self.parts = nn.ModuleList(map(Standardiser, widths, design.parts))

    def read(self, release: Release) -> None:
        for part in self.parts:
            cast(Standardiser, part).read(release)

    def pulled_back(self, head: Tensor) -> Tensor:
        """A head's rows as they act before the whitening, which is symmetric."""
        pieces = zip(self.parts, head[:, :-1].split(self.widths, 1), self.scales, strict=True)
        return torch.cat([cast(Standardiser, part).whitened(piece) * scale for part, piece, scale in pieces], 1)

    def forward(self, *signals: Tensor) -> Tensor:
        rows = [part(signal) * scale for part, signal, scale in zip(self.parts, signals, self.scales, strict=True)]
        return F.pad(torch.cat(rows, 1), (0, 1), value=self.constant)
