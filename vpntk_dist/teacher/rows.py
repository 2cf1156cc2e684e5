"""What the head reads: each part standardised, side by side, and a constant."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.embedding.release import Release
from vpntk_dist.teacher.plan import Design
from vpntk_dist.teacher.standardiser import Standardiser


class Rows(nn.Module):
    def __init__(self, design: Design, widths: Sequence[int]) -> None:
        super().__init__()
        self.constant, self.widths = design.schedule.constant, list(widths)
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
