"""The signal `style`: about sixteen numbers for an image's colour and texture, wherever things lie in it.

They are the mean colour, the logarithm of the amplitude in each octave, the correlations between the three axes, and
the kurtosis of the fine detail. Public constants scale each to a deviation near 1 among photographs.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.engine.fitting.denoise import frequencies
from vpntk_dist.methods.images.spectrum import Spectrum

#: The frequencies between brightness's bands. The first lies just above the mean, which is in none.
_LOWEST = 0.5
_OCTAVES = (3, 6.5, 13, 26, 52)
#: An edge above this part of the side would leave too small a band.
_HIGHEST_EDGE = 0.8
#: An amplitude below this is lost when pixels are rounded to bytes.
_FLOOR = 5e-4
_QUIET = 1e-3
_MOST_CORRELATION = 0.98

# A style's coordinates: the mean colour, the bands of brightness, those of colour, the correlations, the kurtosis.
_AXES = 3
_COLOUR_BANDS = 4
_CORRELATIONS = 3
_BRIGHTNESS_BANDS = slice(-_COLOUR_BANDS)

# What is usual among photographs, and the deviations from it.
_USUAL_COLOUR = (-0.15, 0.03, 0)
_USUAL_CONTRAST = 0.2
_USUAL_LOG_KURTOSIS = 1.6
_COLOUR_SPREADS = (0.17, 0.05, 0.02)
#: Of each correlation, and of the kurtosis's logarithm.
_SHAPE_SPREAD = 0.4
#: Of log amplitudes: brightness's level and its slope between octaves, and a colour axis's level and its slope.
_LEVEL_SPREAD = 0.6
_SLOPE_SPREAD = 0.3
_COLOUR_LEVEL_SPREAD = 0.4
_COLOUR_SLOPE_SPREAD = 0.35


class Traits(NamedTuple):
    colour: Tensor  # [n, 3]
    log_amplitudes: Tensor  # [n, bands]
    correlations: Tensor  # [n, 3]: of axis 1 with 0, of 2 with 0, and of 2 with 1 once 0 is taken out
    log_kurtosis: Tensor  # [n, 1]


class Style(nn.Module):
    #: [bands, 3·side·side]: 1 where a coefficient is in a band. Brightness has octaves, and each colour axis two bands.
    bands: Tensor
    detail: Tensor
    usual: Tensor
    encoding: Tensor
    decoding: Tensor

    def __init__(self, spectrum: Spectrum) -> None:
        super().__init__()
        self.spectrum = spectrum
        frequency = frequencies(spectrum.side)
        edges = [_LOWEST, *(edge for edge in _OCTAVES if edge < _HIGHEST_EDGE * spectrum.side), torch.inf]
        split = edges[min(2, len(edges) - 2)]  # Above it lie the detail, and each colour axis's second band.
        ranges = [(0, *pair) for pair in pairwise(edges)]
        ranges += [(axis, *pair) for axis in (1, 2) for pair in pairwise([_LOWEST, split, torch.inf])]
        bands = torch.zeros(len(ranges), _AXES, *frequency.shape)
        for band, (axis, low, high) in enumerate(ranges):
            bands[band, axis] = (frequency >= low) & (frequency < high)
        bands = bands.flatten(1)
        self.sizes = [_AXES, len(bands), _CORRELATIONS, 1]
        amplitudes = _USUAL_CONTRAST * (bands @ spectrum.prior.flatten().square().cpu()).sqrt()
        usual_shape = torch.tensor([0] * _CORRELATIONS + [_USUAL_LOG_KURTOSIS])
        usual = torch.cat([torch.tensor(_USUAL_COLOUR), amplitudes.log(), usual_shape])
        colour = 1 / torch.tensor(_COLOUR_SPREADS)
        shape = 1 / torch.full_like(usual_shape, _SHAPE_SPREAD)
        encoding = torch.block_diag(colour.diag(), _contrasts(len(edges) - 1), shape.diag())
        buffers = {"bands": bands, "detail": (frequency >= split).float(), "usual": usual, "encoding": encoding}
        for name, buffer in {**buffers, "decoding": encoding.inverse()}.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, coefficients: Tensor) -> Tensor:
        amplitudes = self._amplitudes(coefficients)
        first, second, third = self._level(coefficients, amplitudes)
        correlations = [_dot(second, first), _dot(third, first), _dot(_less(third, first), _less(second, first))]
        power = self.spectrum.invert(coefficients[:, 0] * self.detail).square().flatten(1) + _FLOOR**2
        kurtosis = power.square().mean(1, keepdim=True) / power.mean(1, keepdim=True).square()
        traits = torch.cat([coefficients[:, :, 0, 0], amplitudes.log(), *correlations, kurtosis.log()], 1)
        return (traits - self.usual) @ self.encoding.T

    def grey_coordinates(self) -> list[int]:
        """Those that can vary in a grey image."""
        brightness = 0
        octaves = range(_AXES, _AXES + len(self.bands) - _COLOUR_BANDS)
        kurtosis = len(self.usual) - 1
        return [brightness, *octaves, kurtosis]

    def traits(self, style: Tensor) -> Traits:
        return Traits(*(style @ self.decoding.T + self.usual).split(self.sizes, 1))

    def impose(self, coefficients: Tensor, traits: Traits) -> Tensor:
        """Give a spectrum the colour, amplitudes and correlations of `traits`, and keep its layout."""
        first, second, third = self._level(coefficients, self._amplitudes(coefficients))
        second = _less(second, first)
        third = _less(_less(third, first), second)
        a, b, c = traits.correlations.clamp(-_MOST_CORRELATION, _MOST_CORRELATION).split(1, 1)
        mixed = torch.cat([first, _blend(a, first, second), _blend(b, first, _blend(c, second, third))], 1)
        wanted = _above_floor(traits.log_amplitudes)
        mixed = (mixed * (wanted / self._amplitudes(mixed) @ self.bands)).view_as(coefficients)
        return mixed + F.pad(traits.colour[:, :, None, None], (0, self.spectrum.side - 1) * 2)

    def impose_brightness(self, coefficients: Tensor, traits: Traits) -> Tensor:
        """The same for the brightness axis alone, [n, 1, side, side]."""
        bands = self.bands[_BRIGHTNESS_BANDS, : self.spectrum.side**2]
        wanted = _above_floor(traits.log_amplitudes[:, _BRIGHTNESS_BANDS])
        found = (coefficients.flatten(1).square() @ bands.T + _FLOOR**2).sqrt()
        scaled = coefficients * (wanted / found @ bands).view_as(coefficients)
        return scaled + F.pad(traits.colour[:, :1, None, None], (0, self.spectrum.side - 1) * 2)

    def _amplitudes(self, coefficients: Tensor) -> Tensor:
        return (coefficients.flatten(1).square() @ self.bands.T + _FLOOR**2).sqrt()

    def _level(self, coefficients: Tensor, amplitudes: Tensor) -> tuple[Tensor, ...]:
        """Each axis with norm 1, and with its bands in the prior's proportions."""
        gains = (self.usual[_AXES : _AXES + len(self.bands)].exp() / amplitudes) @ self.bands
        return F.normalize((coefficients.flatten(1) * gains).unflatten(1, (_AXES, -1)), dim=2, eps=_QUIET).unbind(1)


def _above_floor(log_amplitudes: Tensor) -> Tensor:
    """The amplitudes that measure as these, once the floor is added."""
    return (log_amplitudes.clamp_max(0).mul(2).exp() - _FLOOR**2).clamp_min(1e-10).sqrt()


def _contrasts(octaves: int) -> Tensor:
    """Log amplitudes all rise and fall with an image's contrast. Its level and their differences vary separately."""
    band = torch.eye(octaves + _COLOUR_BANDS)
    level = band[:octaves].mean(0)
    rows = [level / _LEVEL_SPREAD, *((high - low) / _SLOPE_SPREAD for low, high in pairwise(band[:octaves]))]
    for low, high in band[octaves:].split(2):
        rows += [((low + high) / 2 - level) / _COLOUR_LEVEL_SPREAD, (high - low) / _COLOUR_SLOPE_SPREAD]
    return torch.stack(rows)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _less(a: Tensor, b: Tensor) -> Tensor:
    """The direction of `a` once the unit vector `b` is taken out."""
    return F.normalize(a - _dot(a, b) * b, dim=1, eps=_QUIET)


def _blend(correlation: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return correlation * a + (1 - correlation.square()).sqrt() * b
