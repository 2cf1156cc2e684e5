"""The style, and the lowest mirror-symmetric frequencies."""

import torch
from torch import Tensor

from vpntk_dist.embedding.signals.cosines import Cosines


class Coarse(Cosines):
    needs = ("cosines", "style")

    def forward(self, cosines: Tensor, style: Tensor) -> Tensor:  # type: ignore[override]
        return torch.cat([style, self.spectrum.lowest(cosines)], 1)


PLUGIN = Coarse
