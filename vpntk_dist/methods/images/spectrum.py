"""Signals made from the pixels' cosine spectrum, for a Gaussian model of images.

An image is taken to one brightness axis and two colour axes, and through a two-dimensional cosine transform.
Photographs have amplitudes that fall off with frequency, and much less colour than brightness. Dividing by that
public prior spreads a row's norm over its coordinates, so that the first few do not use it all up.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.engine.denoise import cosine_basis, frequencies
from vpntk_dist.engine.extractors import resize

LEAST_SIDE = 8
#: `spectrum` keeps frequencies up to this many half-cycles an image, and `coarse` up to the second.
FINEST, COARSEST = 64, 4.5
_AXES = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
_AXIS_PRIOR = torch.tensor([1.0, 0.25, 0.1])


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
        falloff = (frequency > 0) / (1 + frequency.square()) ** 0.6
        prior = _AXIS_PRIOR[:, None, None] * falloff / falloff.norm()
        whitening = torch.where(prior > 0, 1 / prior, 0)
        # Class means lie mostly in low frequencies, in brightness, and in what a mirror leaves unchanged.
        even = torch.arange(side) % 2 == 0
        interest = (
            torch.tensor([1, 0.7, 0.5])[:, None, None] * torch.where(even, 1, 0.5) / (1 + (frequency / 12) ** 2).sqrt()
        )
        reach = torch.tensor([COARSEST, COARSEST, 0])[:, None, None]
        coarse = ((frequency > 0) & (frequency <= reach) & even).flatten().nonzero()[:, 0]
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
        return self.transform(torch.einsum("ac,nchw->nahw", self.axes, resize(images, self.side) - 0.5))

    def to_images(self, coefficients: Tensor) -> Tensor:
        return torch.einsum("ac,nahw->nchw", self.axes, self.invert(coefficients)) + 0.5

    def fine(self, coefficients: Tensor) -> Tensor:
        """The signal `spectrum`, [n, 3, kept, kept]."""
        return coefficients[..., : self.kept, : self.kept] * self.emphasis

    def tints(self, coefficients: Tensor) -> Tensor:
        """The signal `tints`, [n, 3, side, side]: the pixels on the three axes, with colour as strong as brightness."""
        return self.invert(coefficients * (self.prior[0, 0, 1] / self.prior[:, :1, 1:2]) ** 0.8)

    def lowest(self, coefficients: Tensor) -> Tensor:
        """The lowest mirror-symmetric frequencies, each with a deviation near 1. `coarse` is the style and these."""
        contrast = (coefficients[:, 0].flatten(1)[:, 1:].square().sum(1, keepdim=True) + 1e-5).sqrt()
        return coefficients.flatten(1)[:, self.coarse_index] * self.coarse_scale / contrast
