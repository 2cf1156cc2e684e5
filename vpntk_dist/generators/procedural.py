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
#: A style's numbers: the base colour, the matrix that mixes three fields into RGB, and the spectrum.
_STYLE_PARTS = [3, 9, 4]
_STYLE_WIDTH = sum(_STYLE_PARTS)
#: What one deviation of a style's number does: to the colour's logit, and to an entry of the matrix…
_COLOUR_SPREAD = 0.6
_MIXING_SPREAD = 0.35
#: …and to the spectrum's exponent, and the logarithms of its knee and of its stretch.
_SLOPE_SPREAD = 0.8
_KNEE_SPREAD = 0.6
_STRETCH_SPREAD = 0.4
#: The usual exponent, and the usual knee in cycles per image.
_SLOPE = 2.1
_KNEE = 2
#: As in photographs, brightness varies more than hue: the first field moves all three channels together.
_BRIGHTNESS = (0.9, 0.0, 0.0)


class ProceduralGenerator(Generator):
    """Gaussian fields with a power-law spectrum, mixed into colours.

    Each class has a style, and each image perturbs its class's.
    """

    classes = _CLASSES

    def __init__(self, device: torch.device, size: int) -> None:
        self._side = min(size, _LARGEST_SIDE)
        # NumPy keeps RandomState's stream fixed, so a class looks the same under every version.
        styles = np.random.RandomState(0).standard_normal((_CLASSES, _STYLE_WIDTH))
        self._styles = torch.from_numpy(styles).float().to(device)

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        count = len(labels)
        side = self._side
        device = self._styles.device
        if count == 0:  # The FFT refuses an empty batch.
            return torch.empty(0, 3, side, side, device=device)
        style = self._styles[labels.to(device)] + _JITTER * torch.randn(count, _STYLE_WIDTH, generator=rng).to(device)
        colour, mixing, spectrum = style.split(_STYLE_PARTS, dim=1)
        white = torch.randn(count, 3, side, side, generator=rng).to(device)
        fields = torch.fft.irfft2(torch.fft.rfft2(white) * _amplitudes(spectrum, side), s=(side, side))
        fields = fields / fields.square().mean(dim=(2, 3), keepdim=True).sqrt().clamp_min(1e-12)
        palette = _MIXING_SPREAD * mixing.reshape(count, 3, 3) + torch.tensor(_BRIGHTNESS, device=device)
        mixed = torch.einsum("ncf,nfhw->nchw", palette, fields)
        return torch.sigmoid(_COLOUR_SPREAD * colour[:, :, None, None] + mixed)


def _amplitudes(spectrum: Tensor, side: int) -> Tensor:
    """The filter `[n, 1, side, side // 2 + 1]` for each row of `spectrum`, over frequencies in cycles per image."""
    slope, knee, stretch, direction = spectrum.T[:, :, None, None, None]
    rows = torch.fft.fftfreq(side, 1 / side, device=spectrum.device)[:, None]
    columns = torch.fft.rfftfreq(side, 1 / side, device=spectrum.device)
    angle = direction * math.pi / 2
    ratio = (_STRETCH_SPREAD * stretch).exp()
    along = (columns * angle.cos() + rows * angle.sin()) * ratio
    across = (rows * angle.cos() - columns * angle.sin()) / ratio
    corner = _KNEE * (_KNEE_SPREAD * knee).exp()
    exponent = _SLOPE + _SLOPE_SPREAD * slope.tanh()
    return (1 + (along.square() + across.square()) / corner.square()) ** (-exponent / 2)
