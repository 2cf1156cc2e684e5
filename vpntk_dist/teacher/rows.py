"""What the head reads: each part standardised, side by side, and a constant."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.embedding.release import Release
from vpntk_dist.teacher.plan import Design
from vpntk_dist.teacher.standardiser import Standardiser


class Rows(nn.Module):
    def __init__(self, design: Design, widths: Sequence[int]) -> None:
        super().__init__()
        self.constant, self.width = design.schedule.constant, sum(widths) + 1
        self.scales = [math.sqrt(part.weight * (1 - self.constant**2)) for part in design.parts]
        self.parts = nn.ModuleList(map(Standardiser, widths, design.parts))

    def read(self, release: Release) -> None:
        for part in self.parts:
            assert isinstance(part, Standardiser)
            part.read(release)

    def forward(self, *signals: Tensor) -> Tensor:
        rows = [part(signal) * scale for part, signal, scale in zip(self.parts, signals, self.scales, strict=True)]
        return F.pad(torch.cat(rows, 1), (0, 1), value=self.constant)
