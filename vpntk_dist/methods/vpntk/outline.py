"""The mean picture's finer bands, which show where the parts of aligned images lie.

A start has its colours and its broad shapes right, and its finer bands are mostly noise. A descent that begins from
that noise finds a second nose in it. So as far as images are aligned, those bands give way to the mean's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common import seeds
from vpntk_dist.engine.fitting.denoise import shrink_classes, spectral_groups
from vpntk_dist.engine.signals import Signal
from vpntk_dist.methods.vpntk import tuning
from vpntk_dist.methods.vpntk.rounds import OUTLINE
from vpntk_dist.methods.vpntk.signals import Bands
from vpntk_dist.methods.vpntk.starts import Starts
from vpntk_dist.release.recipe import Recipe, SignalSpec
from vpntk_dist.release.release import Release

_LEAST_MEMBERSHIP = 0.1


class Outline(Signal):
    """The brightness spectrum from the band `first` on, with equal energy in each of the `bands`. A unit row."""

    #: [side²]: what a coefficient is multiplied by, once it is in units of its band's amplitude.
    weights: Tensor

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.bands = Bands(**spec.options["bands"])
        self.first = spec.options["first"]
        kept = self.bands.membership[:, self.first :]
        self.register_buffer("weights", (kept / kept.sum(0)).mean(1).sqrt())

    def forward(self, images: Tensor) -> Tensor:
        spectra = self.bands.spectrum.from_images(images.float().expand(-1, 3, -1, -1))[:, :1]
        amplitudes = (self.bands.levels_of(spectra) @ self.bands.membership.T).exp()
        return (spectra.flatten(2) * self.bands.spectrum.side / amplitudes)[:, 0] * self.weights

    def spectrum_of(self, row: Tensor, side: int) -> Tensor:
        """The spectrum [side²] that a row stands for, in units of each band's amplitude."""
        own = self.bands.spectrum.side
        # At the edge of the first band the weights fade to zero, and dividing by them would leave only noise.
        is_inside = self.bands.membership[:, self.first :].sum(1) > _LEAST_MEMBERSHIP
        spectrum = torch.where(is_inside, row / self.weights, 0).view(own, own)
        return F.pad(spectrum, (0, side - own, 0, side - own)).flatten()


class Guide(nn.Module):
    """Puts the released outline into starts of the first canvas's side. Until it has read one, it changes nothing."""

    #: [side²]: the part of each coefficient that is replaced.
    parts: Tensor
    #: [side²], in units of each band's amplitude.
    outline: Tensor
    #: [classes, 3, side²]: how each class's mean start differs from that of all. The outline does not say.
    departures: Tensor

    def __init__(self, bands: Bands, classes: int) -> None:
        super().__init__()
        self.bands = bands
        self.register_buffer("parts", torch.zeros(bands.spectrum.side**2))
        self.register_buffer("outline", torch.zeros_like(self.parts))
        self.register_buffer("departures", torch.zeros(classes, 3, len(self.parts)))

    @torch.no_grad()
    def read(self, release: Release, starts: Starts) -> None:
        """A bank's images need no guide, and some releases have no outline."""
        signal = _signal(release)
        if signal is None or starts.bank.numel():
            return
        side = self.bands.spectrum.side
        self.parts.copy_(alignment(release) * self.bands.membership[:, signal.first :].sum(1))
        self.outline.copy_(tuning.OUTLINE_GAIN * signal.spectrum_of(_filtered(signal, release), side))
        # Every class gets the same noise, which then cancels in their differences.
        noise = seeds.noise_rows(range(tuning.CLASS_STARTS), starts.sampler.noise_dim, starts.bank.device, OUTLINE)
        classes = torch.arange(len(self.departures), device=noise.device)
        means = self._spectra(torch.stack([starts(label.expand(len(noise)), noise, side).mean(0) for label in classes]))
        self.departures.copy_(means - torch.tensordot(release.proportions().to(means), means, 1))

    def forward(self, starts: Tensor, labels: Tensor, ceiling: Tensor) -> Tensor:
        """`ceiling` is [n, axes, bands], as for a canvas of one pixel."""
        channels, side = starts.shape[1:3]
        typical = self.departures[labels]
        typical[:, 0] += self.outline * (ceiling[:, 0, : self.bands.count] @ self.bands.membership.T)
        spectra = self._spectra(starts).lerp(typical, self.parts)
        return self.bands.spectrum.to_images(spectra.unflatten(2, (side, side)))[:, :channels]

    def _spectra(self, images: Tensor) -> Tensor:
        return self.bands.spectrum.from_images(images.expand(-1, 3, -1, -1)).flatten(2)


def alignment(release: Release) -> float:
    """From 0, where the release shows no place that fine detail prefers, to 1."""
    signal = _signal(release)
    return min(1, float(_filtered(signal, release).square().sum()) / tuning.ALIGNED) if signal else 0


def _signal(release: Release) -> Outline | None:
    return next((Outline(spec, [], release.recipe) for spec in release.recipe.signals if spec.name == OUTLINE), None)


def _filtered(signal: Outline, release: Release) -> Tensor:
    groups = spectral_groups(torch.zeros(1, dtype=torch.int64), signal.bands.spectrum.side)
    return shrink_classes(*release.mean(OUTLINE), torch.ones(1, dtype=torch.float64), groups)[0].float()
