"""Signals made from the pixels' cosine spectrum, for a Gaussian model of images.

An image is taken to one brightness axis and two colour axes, and through a two-dimensional cosine transform.
Photographs have amplitudes that fall off with frequency, and much less colour than brightness. Dividing by that
public prior spreads a row's norm over its coordinates, so that the first few do not use it all up.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.engine.fitting.denoise import cosine_basis, frequencies
from vpntk_dist.engine.resampling import resize

LEAST_SIDE = 8
#: `spectrum` keeps frequencies up to this many half-cycles an image.
FINEST = 64
#: `coarse` keeps them up to these, on each axis.
_COARSE_REACH = torch.tensor([4.5, 4.5, 0])
#: Brightness, red against blue, and green against both.
_AXES = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
_MID_GREY = 0.5
#: A photograph's amplitude on each axis, and the power of 1 + frequency² by which it falls off.
_AXIS_PRIOR = torch.tensor([1.0, 0.25, 0.1])
_FALLOFF = 0.6
#: Class means lie mostly in brightness, in what a mirror leaves unchanged, and below this frequency.
_AXIS_INTEREST = torch.tensor([1, 0.7, 0.5])
_ODD_INTEREST = 0.5
_INTERESTING_FREQUENCY = 12
#: `tints` raises each colour axis by this power of how much weaker it is than brightness.
_TINT_POWER = 0.8
#: Added to a square contrast, so that a flat image divides by no zero.
_FLAT = 1e-5


class Spectrum(nn.Module):
    """Coefficients are [n, axis, vertical frequency, horizontal frequency]. Their squares add up to a mean square."""

    axes: Tensor
    basis: Tensor
    #: The amplitude that a photograph is expected to have, relative to its contrast. It is 0 for the mean.
    prior: Tensor
    #: What `spectrum` multiplies the coefficients by.
    emphasis: Tensor
    coarse_index: Tensor
    coarse_scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.side = side = max(size, LEAST_SIDE)
        self.kept = min(side, FINEST)
        frequency = frequencies(side)
        falloff = (frequency > 0) / (1 + frequency.square()) ** _FALLOFF
        prior = _AXIS_PRIOR[:, None, None] * falloff / falloff.norm()
        whitening = torch.where(prior > 0, 1 / prior, 0)
        even = torch.arange(side) % 2 == 0
        interest = _AXIS_INTEREST[:, None, None] * torch.where(even, 1, _ODD_INTEREST)
        interest = interest / (1 + (frequency / _INTERESTING_FREQUENCY) ** 2).sqrt()
        coarse = ((frequency > 0) & (frequency <= _COARSE_REACH[:, None, None]) & even).flatten().nonzero()[:, 0]
        buffers = {
            "axes": _AXES,
            "basis": cosine_basis(side) / math.sqrt(side),
            "prior": prior,
            "emphasis": (whitening * interest)[:, : self.kept, : self.kept],
            "coarse_index": coarse,
            "coarse_scale": whitening.flatten()[coarse],
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def transform(self, maps: Tensor) -> Tensor:
        return self.basis @ maps @ self.basis.T

    def invert(self, coefficients: Tensor) -> Tensor:
        return (self.basis.T * self.side**2) @ coefficients @ self.basis

    def from_images(self, images: Tensor) -> Tensor:
        return self.transform(torch.einsum("ac,nchw->nahw", self.axes, resize(images, self.side) - _MID_GREY))

    def to_images(self, coefficients: Tensor) -> Tensor:
        return torch.einsum("ac,nahw->nchw", self.axes, self.invert(coefficients)) + _MID_GREY

    def to_grey(self, brightness: Tensor) -> Tensor:
        """The same from the first axis alone, to one channel."""
        return self.invert(brightness) * 3**-0.5 + _MID_GREY

    def fine(self, coefficients: Tensor) -> Tensor:
        """The signal `spectrum`, [n, 3, kept, kept]."""
        return coefficients[..., : self.kept, : self.kept] * self.emphasis

    def tints(self, coefficients: Tensor) -> Tensor:
        """The signal `tints`, [n, 3, side, side]: the pixels on the three axes, with colour as strong as brightness."""
        strengths = self.prior[:, :1, 1:2]  # Each axis's at the lowest frequency.
        return self.invert(coefficients * (strengths[0] / strengths) ** _TINT_POWER)

    def lowest(self, coefficients: Tensor) -> Tensor:
        """The lowest mirror-symmetric frequencies, each with a deviation near 1. `coarse` is the style and these."""
        varying = coefficients[:, 0].flatten(1)[:, 1:]  # Brightness, without its mean.
        contrast = (varying.square().sum(1, keepdim=True) + _FLAT).sqrt()
        return coefficients.flatten(1)[:, self.coarse_index] * self.coarse_scale / contrast
