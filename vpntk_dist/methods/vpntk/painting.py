"""From a starting image and its prompt to an image, and what the extractor is shown of it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.engine.extractors import resize
from vpntk_dist.methods.vpntk.signals import Bands

#: Contrast is measured at this side at most, as what a blur of this width removes.
_CONTRAST_SIDE = 32
_BLUR = 5
#: A third of a grey level. Even a flat image can be changed by this much.
_LEAST_CONTRAST = 1.4e-3
#: Normal numbers for one image's zoom and its two shifts.
JITTER_NOISE = 3
#: The step below which the total variation is smooth, in units of the contrast.
_SMOOTH_STEP = 0.15


def _detail(images: Tensor) -> Tensor:
    small = resize(images.detach(), min(images.shape[-1], _CONTRAST_SIDE))
    return small - F.avg_pool2d(F.pad(small, [_BLUR // 2] * 4, mode="replicate"), _BLUR, 1)


def contrast(images: Tensor) -> Tensor:
    """[n, 1, 1, 1]. Every change is measured in it, so that a calm sea is not treated like a town."""
    return _detail(images).std((1, 2, 3), keepdim=True) + _LEAST_CONTRAST


def roughness(images: Tensor) -> Tensor:
    """Each image's total variation, [n]."""
    scaled = images / contrast(images)
    steps = (scaled.diff(dim=axis).square() + _SMOOTH_STEP**2 for axis in (2, 3))
    return torch.stack([step.sqrt().mean((1, 2, 3)) for step in steps]).sum(0)


def jittered(images: Tensor, jitter: Tensor, grain: Tensor, side: int) -> Tensor:
    """Images with grain, zoomed and shifted a little, at `side`. They are not mirrored: an X-ray has a left side."""
    zoom, shifts = jitter.tensor_split([1], 1)
    moves = torch.cat([torch.diag_embed((1 + zoom).expand(-1, 2)), 2 * shifts[:, :, None]], 2)
    places = F.affine_grid(moves, [len(images), 1, side, side], align_corners=False)
    grainy = images + contrast(images) * grain.view_as(images[:, :1])
    return F.grid_sample(grainy, places, padding_mode="reflection", align_corners=False)


def enlarged(maps: Tensor, side: int) -> Tensor:
    return maps if maps.shape[-1] == side else F.interpolate(maps, side, mode="bicubic")


class Painting(nn.Module):
    """Images are [n, 3, side, side], grey ones too. Prompts are on the spectrum's axes: brightness and two colours."""

    #: [3, bands]: how far an image's levels may lie above those of its start.
    headroom: Tensor

    def __init__(self, bands: Bands, channels: int) -> None:
        super().__init__()
        self.bands = bands
        self.side = self.bands.spectrum.side
        self.channels = channels
        self.register_buffer("headroom", torch.zeros(3, self.bands.count))

    def limits(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The prompts' unit on each axis [n, channels, 1, 1], and the ceiling of each band [n, 3, bands]."""
        axes = self.bands.spectrum.axes[: self.channels]
        units = torch.einsum("ac,nchw->nahw", axes, _detail(starts)).std((2, 3), keepdim=True) + _LEAST_CONTRAST
        return units.minimum(units[:, :1]), self.bands.levels(starts) + self.headroom

    def forward(self, starts: Tensor, prompts: Sequence[Tensor], units: Tensor, ceiling: Tensor) -> Tensor:
        """`prompts` are grids [n, channels, any, any]. Gradients pass the ends of [0, 1] only on the way back in."""
        prompt = torch.stack([enlarged(grid, self.side) for grid in prompts]).sum(0)
        change = torch.einsum("ac,nahw->nchw", self.bands.spectrum.axes[: self.channels], units * prompt)
        return _Clamp.apply(self.bands.limited(starts + change, ceiling))


class _Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        clamped = images.clamp(0, 1)
        ctx.save_for_backward(images - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return gradient * (gradient * excess >= 0)
