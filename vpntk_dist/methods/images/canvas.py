"""An image as a layout and some traits, and back. Releases name these signals, so the constants are a stored format."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.engine.resampling import resize
from vpntk_dist.methods.images.spectrum import LEAST_SIDE, Spectrum
from vpntk_dist.methods.images.style import Style, Traits

#: Layouts have at most this side.
SIDE = 32
#: Up to this one, finer detail is described by its amplitude alone.
DETAIL_SIDE = 64
#: The side of the map of where images vary.
GRID = 8
#: A quarter of a grey level.
_QUIET = 1e-3
#: The usual logarithm of the detail's amplitude over that of the octave below it, and its deviation.
_DETAIL = -0.5
_DETAIL_SPREAD = 0.25
#: The most that this logarithm may be in a sample.
_MOST_DETAIL = 1
#: The strength of the grain, beside the edges that it follows.
_GRAIN = 0.3
_GAUSSIAN_KURTOSIS = 3


def layout_side(size: int) -> int:
    return min(max(size, LEAST_SIDE), SIDE)


class Canvas(nn.Module):
    """Spectra are [n, channels, side, side]. A layout is one without its mean colour, half whitened, of norm 1."""

    #: What a spectrum is multiplied by, flat.
    emphasis: Tensor
    #: The coordinates of the style that can vary. Grey images have no colour.
    live: Tensor

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.size = size
        self.channels = channels
        self.side = layout_side(size)
        self.spectrum = Spectrum(self.side)
        self.style = Style(self.spectrum)
        prior = self.spectrum.prior[:channels].flatten()
        live = range(len(self.style.usual)) if channels == 3 else self.style.grey_coordinates()
        self.register_buffer("emphasis", torch.where(prior > 0, prior.rsqrt(), 0), persistent=False)
        self.register_buffer("live", torch.tensor(live), persistent=False)
        self.width = len(prior)
        self.trait_count = len(live) + (size > SIDE)

    def layout(self, images: Tensor) -> Tensor:
        return F.normalize(self.spectra(images)[:, : self.channels].flatten(1) * self.emphasis, dim=1, eps=_QUIET)

    def traits(self, images: Tensor) -> Tensor:
        """The style, and for large images the strength of their detail. Each has a deviation near 1."""
        style = self.style(self.spectra(images)).index_select(1, self.live)
        if self.size <= SIDE:
            return style
        large = resize(images.float().mean(1, keepdim=True), min(self.size, DETAIL_SIDE))
        small = resize(large, SIDE)
        ratio = _amplitude(large - _enlarged(small, large.shape[-1])) / _amplitude(_finest(small))
        return torch.cat([style, (ratio.flatten(1).log() - _DETAIL) / _DETAIL_SPREAD], 1)

    def sparsity(self, traits: Tensor) -> Tensor:
        """[n]: the logarithm of the detail's kurtosis over a Gaussian's. It is high where edges part flat areas."""
        return self._styled(traits).log_kurtosis[:, 0] - math.log(_GAUSSIAN_KURTOSIS)

    def spectra(self, images: Tensor) -> Tensor:
        return self.spectrum.from_images(images.to(self.emphasis.dtype).expand(-1, 3, -1, -1))

    def maps(self, layouts: Tensor) -> Tensor:
        """Layouts as pictures [n, channels, side, side] on the spectrum's axes, at an arbitrary contrast."""
        spectra = layouts * torch.where(self.emphasis > 0, 1 / self.emphasis, 0)
        return self.spectrum.invert(spectra.view(-1, self.channels, self.side, self.side))

    def paint(self, maps: Tensor, traits: Tensor) -> Tensor:
        """Images [n, channels, side, side] in [0, 1] that are laid out like `maps` and have these traits."""
        spectra = self.spectrum.transform(maps / _amplitude(maps[:, :1]))
        style = self._styled(traits)
        if self.channels == 3:
            return self.spectrum.to_images(self.style.impose(spectra, style)).clamp(0, 1)
        brightness = self.style.impose_brightness(spectra, style)
        return self.spectrum.to_grey(brightness).clamp(0, 1)

    def finish(self, images: Tensor, traits: Tensor, noise: Tensor) -> Tensor:
        """Bring painted images to full size. Detail follows their edges, with grain from `noise` [n, DETAIL_SIDE²]."""
        if self.size <= SIDE:
            return resize(images, self.size)
        side = min(self.size, DETAIL_SIDE)
        grey = images.mean(1, keepdim=True)
        finest = _finest(grey)
        grain = noise.view(-1, 1, DETAIL_SIDE, DETAIL_SIDE)[..., :side, :side] * resize(finest.abs(), side)
        detail = _enlarged(grey, side) + _GRAIN * grain
        detail = detail - _enlarged(resize(detail, SIDE), side)
        log_ratio = traits[:, -1, None, None, None] * _DETAIL_SPREAD + _DETAIL
        wanted = log_ratio.clamp_max(_MOST_DETAIL).exp() * _amplitude(finest)
        return _enlarged(_enlarged(images, side) + detail * wanted / _amplitude(detail), self.size).clamp(0, 1)

    def _styled(self, traits: Tensor) -> Traits:
        blank = traits.new_zeros(len(traits), len(self.style.usual))
        return self.style.traits(blank.index_copy(1, self.live, traits[:, : len(self.live)]))


def _finest(maps: Tensor) -> Tensor:
    return maps - F.avg_pool2d(F.pad(maps, (1, 1, 1, 1), mode="replicate"), 3, 1)


def _amplitude(maps: Tensor) -> Tensor:
    return (maps.square().mean((1, 2, 3), keepdim=True) + _QUIET**2).sqrt()


def _enlarged(maps: Tensor, side: int) -> Tensor:
    return maps if maps.shape[-1] == side else F.interpolate(maps, side, mode="bicubic")
