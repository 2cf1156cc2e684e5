"""One octave's images, and how a gradient changes them.

An image is its start plus a prompt, which lives in the cosine spectrum. At a step, each band of each image moves along
its own gradient by a set part of its ceiling, which is the amplitude that a real image would have there. The prompt
decays a little, and a band that exceeds its ceiling is turned down. So shapes move as readily as detail, one rate suits
a calm sea and a town, and fine noise, which is the cheapest way to please a network, is not on offer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.engine.resampling import resampled, resizing
from vpntk_dist.methods.vpntk.signals import Bands
from vpntk_dist.methods.vpntk.tuning import FIRST_FINE_BAND, Tuning
from vpntk_dist.release.recipe import BICUBIC

#: Keeps a band without any energy from dividing by zero.
_TINY = 1e-30


class Canvas:
    """Its tensors stay in place, so that a GPU can replay a step. Spectra are [n, axes, side²], and orthonormal."""

    def __init__(self, bands: Bands, rows: int, channels: int, tuning: Tuning) -> None:
        spectrum = bands.spectrum
        device = spectrum.basis.device
        self.side = side = spectrum.side
        self.bands = bands.count
        self._tuning = tuning
        self._basis = spectrum.basis * side**0.5
        self._axes = spectrum.axes.expand(rows, 3, 3) if channels == 3 else None
        self._averaging = bands.membership / bands.membership.sum(0)
        self._limited = bands.membership.T.contiguous()
        # The mean colour has no ceiling, and moves with the first band.
        self._moved = self._limited.clone()
        self._moved[0, 0] = 1
        self.pixels = torch.zeros(rows, channels, side, side, device=device, requires_grad=True)
        #: What the passes of the loss add to, between two steps.
        self.gradient = torch.zeros_like(self.pixels)
        #: For each band, the part of its ceiling that it moves in a step.
        self.rates = torch.zeros(bands.count, device=device)
        self._decays = torch.full((channels, bands.count), tuning.decay, device=device)
        self._decays[1:, FIRST_FINE_BAND:] = tuning.colour_decay
        self._grainy = self._limited[-tuning.grain_bands :].sum(0)
        self._momentum = torch.zeros(rows, channels, side**2, device=device)
        self._start = torch.zeros_like(self._momentum)
        self._ceiling = torch.ones(rows, channels, bands.count, device=device)

    @torch.no_grad()
    def load(self, images: Tensor, ceiling: Tensor) -> None:
        """Begin from images of this side or less. `ceiling` [n, axes, bands] is for a canvas of one pixel."""
        enlarging = resizing(images.shape[-1], self.side, BICUBIC).to(images.device)
        # One channel of grey has a third of the energy that three have.
        scale = self.side * (self.pixels.shape[1] / 3) ** 0.5
        self._ceiling.copy_(ceiling[:, :, : self.bands] * scale)
        self._momentum.zero_()
        self.gradient.zero_()
        self._paint(self._spectra(resampled(images, enlarging, enlarging)))
        self._start.copy_(self._spectra(self.pixels))

    @torch.no_grad()
    def step(self) -> None:
        gradient = self._spectra(self.gradient)
        roughness = self._spectra(self._variation_gradient())
        gradient.addcmul_(roughness, self._grainy / (roughness.norm() + _TINY), value=self._tuning.smoothness)
        self._momentum.lerp_(gradient, 1 - self._tuning.momentum)
        self.gradient.zero_()
        gains = self.rates * self._ceiling / self._amplitudes(self._momentum)
        spectra = self._spectra(self.pixels).lerp_(self._start, self._decays * self.rates @ self._moved)
        self._paint(spectra.addcmul_(self._momentum, gains @ self._moved, value=-1))

    def _variation_gradient(self) -> Tensor:
        """That of the total variation, which removes grain from flat areas and spares edges."""
        corner = self.pixels[..., :-1, :-1]
        across = self.pixels[..., :-1, 1:] - corner
        down = self.pixels[..., 1:, :-1] - corner
        squares = across.square().addcmul_(down, down).mean(1, keepdim=True)
        scales = (squares + (self._tuning.flat_slope / self.side) ** 2).rsqrt()
        across *= scales
        down *= scales
        gradient = F.pad(across, (1, 0, 0, 1))
        gradient[..., 1:, :-1] += down
        gradient[..., :-1, :-1] -= across.add_(down)
        return gradient

    def _paint(self, spectra: Tensor) -> None:
        cuts = (1 - self._ceiling / self._amplitudes(spectra)).clamp_min(0)
        spectra.addcmul_(spectra, cuts @ self._limited, value=-1)
        if self._axes is not None:
            spectra = self._axes.mT @ spectra
        images = resampled(spectra.view_as(self.pixels), self._basis.T, self._basis.T)
        torch.clamp(images, 0, 1, out=self.pixels)

    def _spectra(self, images: Tensor) -> Tensor:
        spectra = resampled(images, self._basis, self._basis).flatten(2)
        return spectra if self._axes is None else self._axes @ spectra

    def _amplitudes(self, spectra: Tensor) -> Tensor:
        return (spectra.square() @ self._averaging + _TINY).sqrt()
