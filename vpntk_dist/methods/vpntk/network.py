"""The prompt network: from a starting image and its target to a prompt, in one pass."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.methods.vpntk.painting import contrast

#: The channels at the full side, and after each halving.
WIDTHS = (24, 48, 64)
CONDITION = 64
_GROUPS = 4


class _Block(nn.Module):
    """A residual convolution whose channels the condition scales and shifts."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.entry = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="replicate")
        self.norm = nn.GroupNorm(_GROUPS, outputs, affine=False)
        self.modulation = nn.Linear(CONDITION, 2 * outputs)
        self.exit = nn.Conv2d(outputs, outputs, 3, padding=1, padding_mode="replicate")

    def forward(self, maps: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[:, :, None, None].chunk(2, 1)
        maps = self.entry(maps)
        return maps + self.exit(F.silu(self.norm(maps) * (1 + scale) + shift))


class PromptNetwork(nn.Module):
    """A small U-Net. It knows where each pixel lies, and gives zero until it is trained."""

    def __init__(self, classes: int, width: int, side: int, channels: int) -> None:
        super().__init__()
        self.of_target = nn.Linear(width, CONDITION)
        self.of_class = nn.Embedding(classes, CONDITION)
        self.places = nn.Parameter(torch.zeros(WIDTHS[0], side, side))
        self.entry = nn.Conv2d(3, WIDTHS[0], 1)
        self.down = nn.ModuleList(map(_Block, (WIDTHS[0], *WIDTHS), WIDTHS))
        self.up = nn.ModuleList(_Block(fine + coarse, fine) for fine, coarse in pairwise(WIDTHS))
        self.exit = nn.Conv2d(WIDTHS[0], channels, 1, bias=False)
        nn.init.zeros_(self.exit.weight)

    @property
    def is_trained(self) -> bool:
        return bool(self.exit.weight.any())

    def forward(self, starts: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
        dtype = self.places.dtype
        condition = F.silu(self.of_target(targets.to(dtype) * targets.shape[1] ** 0.5) + self.of_class(labels))
        standardised = (starts - starts.mean((2, 3), keepdim=True)) / contrast(starts)
        maps = self.entry(standardised.to(dtype)) + self.places
        skips = []
        for depth, block in enumerate(self.down):
            maps = block(F.avg_pool2d(maps, 2) if depth else maps, condition)
            skips.append(maps)
        for block, skip in reversed(list(zip(self.up, skips[:-1], strict=True))):
            maps = block(torch.cat([skip, F.interpolate(maps, skip.shape[2:], mode="bilinear")], 1), condition)
        return self.exit(maps).float()
