"""An image's traits, and then its layout."""

import torch
from torch import Tensor

from vpntk_dist.embedding.signals import Signal


class Appearance(Signal):
    needs = ("traits", "layout")

    def forward(self, traits: Tensor, layout: Tensor) -> Tensor:
        return torch.cat([traits, layout], 1)


PLUGIN = Appearance
