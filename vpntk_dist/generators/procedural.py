"""Smooth coloured noise: a class-conditional generator that needs no download."""

import math

import numpy as np
import torch
from torch import Tensor

from .base import Generator

_CLASSES = 1000
#: The spectra fall off steeply, so a larger canvas would add time and little detail.
_LARGEST_SIDE = 128
#: How far an image's style strays from its class's, as a fraction of the spread between classes.
_JITTER = 0.35


class ProceduralGenerator(Generator):
    """Gaussian fields with a power-law spectrum, mixed into colours.

    A style is 16 numbers: a base colour (3), a matrix that mixes three fields into RGB (9), and the spectrum's slope,
    knee, stretch and direction. Each class has one, and each image perturbs its class's.
    """

    classes = _CLASSES

    def __init__(self, device: torch.device, size: int) -> None:
        self._side = min(size, _LARGEST_SIDE)
        # NumPy keeps RandomState's stream fixed, so a class looks the same under every version.
        self._styles = torch.from_numpy(np.random.RandomState(0).standard_normal((_CLASSES, 16))).float().to(device)

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        count, side, device = len(labels), self._side, self._styles.device
        if count == 0:  # The FFT refuses an empty batch.
            return torch.empty(0, 3, side, side, device=device)
        style = self._styles[labels.to(device)] + _JITTER * torch.randn(count, 16, generator=rng).to(device)
        colour, mixing, spectrum = style.split([3, 9, 4], dim=1)
        white = torch.randn(count, 3, side, side, generator=rng).to(device)
        fields = torch.fft.irfft2(torch.fft.rfft2(white) * _amplitudes(spectrum, side), s=(side, side))
        fields = fields / fields.square().mean(dim=(2, 3), keepdim=True).sqrt().clamp_min(1e-12)
        # As in photographs, brightness varies more than hue: the first field moves all three channels together.
        palette = 0.35 * mixing.reshape(count, 3, 3) + torch.tensor([0.9, 0.0, 0.0], device=device)
        return torch.sigmoid(0.6 * colour[:, :, None, None] + torch.einsum("ncf,nfhw->nchw", palette, fields))


def _amplitudes(spectrum: Tensor, side: int) -> Tensor:
    """The filter `[n, 1, side, side // 2 + 1]` for each row of `spectrum`, over frequencies in cycles per image."""
    slope, knee, stretch, direction = spectrum.T[:, :, None, None, None]
    rows = torch.fft.fftfreq(side, 1 / side, device=spectrum.device)[:, None]
    columns = torch.fft.rfftfreq(side, 1 / side, device=spectrum.device)
    angle, ratio = direction * math.pi / 2, (0.4 * stretch).exp()
    along = (columns * angle.cos() + rows * angle.sin()) * ratio
    across = (rows * angle.cos() - columns * angle.sin()) / ratio
    corner = 2 * (0.6 * knee).exp()
    return (1 + (along.square() + across.square()) / corner.square()) ** (-(2.1 + 0.8 * slope.tanh()) / 2)
