"""What the `vpntk` preset computes from an image. Each signal's constants are its options."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.classifier.views import Centred
from vpntk_dist.engine.fitting.denoise import frequencies
from vpntk_dist.engine.resampling import resampled
from vpntk_dist.engine.signals import Signal
from vpntk_dist.engine.views import unit
from vpntk_dist.methods.images.spectrum import Spectrum
from vpntk_dist.release.recipe import Recipe, SignalSpec
from vpntk_dist.release.release import Release
from vpntk_kernels import layer_positions, layer_statistics


class Statistics(Signal):
    """Each channel's mean and deviation over one layer's map, as a unit row. The options are the kernel's."""

    costly = True

    def forward(self, layer: Tensor) -> Tensor:
        return layer_statistics(layer, backend=self.backend, **self.spec.options)


class Recentred(Centred):
    """Of statistics. Each centre is released for what those before it leave, so its error is smaller."""

    def adapt(self, earlier: Release) -> None:
        centres = [centre(*earlier.mean(view)) for view in self.spec.options["means"]]
        self.standardiser.centres = torch.stack(centres).float()


def centre(mean: Tensor, noise: Tensor) -> Tensor:
    """Channels are much alike, and so are a channel's mean and deviation. The rest is shrunk by Wiener's filter."""
    means, deviations = mean.view(2, -1)
    parts = torch.stack([means + deviations, means - deviations]) / 2
    rest = parts - parts.mean(1, keepdim=True)
    noisy = (noise.square() / 2 / rest.square().mean(1, keepdim=True)).clamp_max(1)
    common, contrary = parts - noisy * rest
    centre = torch.cat([common + contrary, common - contrary])
    return centre / centre.norm().clamp_min(1)


class Positions(Signal):
    """What sets each place apart from the rest of the image, in some layers: [n, channels, grid, grid].

    Without a `grid`, the places are the first layer's own.
    """

    costly = True
    compact = True

    def forward(self, *layers: Tensor) -> Tensor:
        grid = self.spec.options["grid"] or layers[0].shape[-1]
        maps = [_pooled(layer_positions(layer, backend=self.backend), grid) for layer in layers]
        return torch.cat(maps, 1) if len(maps) > 1 else maps[0]


def _pooled(maps: Tensor, grid: int) -> Tensor:
    """Unit maps as unit maps on another grid."""
    side = maps.shape[-1]
    if side == grid:
        return maps
    averaging = F.adaptive_avg_pool1d(torch.eye(side, device=maps.device), grid).T
    return unit(resampled(maps, averaging, averaging).flatten(1)).view(len(maps), -1, grid, grid)


class Bands(nn.Module):
    """The strength of an image in overlapping bands of its spectrum, on one brightness axis and two colour axes.

    Frequencies up to `first` half-cycles an image form the first band, and each further band is half an octave. No
    band is taken to hold less variance than `floor`.
    """

    #: [coefficients, bands]: each coefficient is shared by its two nearest bands. The mean colour is in none.
    membership: Tensor

    def __init__(self, side: int, first: float, floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.spectrum = Spectrum(side)
        self.count = 1 + int(2 * math.log2(self.spectrum.side / first))
        places = 2 * (frequencies(self.spectrum.side).flatten() / first).clamp_min(1).log2()
        distances = places.clamp_max(self.count - 1)[:, None] - torch.arange(self.count)
        membership = (1 - distances.abs()).clamp_min(0)
        membership[0] = 0
        self.register_buffer("membership", membership, persistent=False)

    def levels(self, images: Tensor) -> Tensor:
        """The logarithm of each band's amplitude, [n, 3, bands]."""
        return self.levels_of(self.spectrum.from_images(images.expand(-1, 3, -1, -1)))

    def shape(self, images: Tensor) -> Tensor:
        """The levels less the image's contrast, which is the mean level of its brightness."""
        levels = self.levels(images)
        return levels - levels[:, :1].mean(2, keepdim=True)

    def levels_of(self, spectra: Tensor) -> Tensor:
        powers = (spectra.flatten(2) * self.spectrum.side).square() @ self.membership / self.membership.sum(0)
        return (powers + self.floor).log() / 2


class BandShape(Signal):
    """How the bands' shape departs from a photograph's, in rows that mostly lie within the unit ball.

    Options: those of the `bands`, a photograph's `slope` from band to band and its level on the three `axes`, the
    `limit` on one departure, and the `usual` one, which gives a row the norm 1.
    """

    photograph: Tensor

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.bands = Bands(**spec.options["bands"])
        places = torch.arange(self.bands.count) - (self.bands.count - 1) / 2
        axes = torch.tensor(spec.options["axes"][: recipe.channels])
        self.register_buffer("photograph", axes[:, None] + spec.options["slope"] * places)
        self.radius = spec.options["usual"] * math.sqrt(self.photograph.numel())

    def forward(self, images: Tensor) -> Tensor:
        departures = self.bands.shape(images.float())[:, : len(self.photograph)] - self.photograph
        limit = self.spec.options["limit"]
        return departures.clamp(-limit, limit).flatten(1) / self.radius

    def shape_of(self, row: Tensor) -> Tensor:
        """The shape [channels, bands] that a row stands for."""
        return self.photograph + self.radius * row.view_as(self.photograph)
