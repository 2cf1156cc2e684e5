"""What the noisy sums say about appearance. Later rounds and `fit` read the same estimates.

How many coefficients and directions are modelled follows from the noise on the release's means.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.engine.denoise import (
    clean_eigenvalues,
    frequencies,
    group_means,
    shrink_classes,
    shrink_maps,
    spectral_groups,
)
from vpntk_dist.methods.images import rounds
from vpntk_dist.methods.images.canvas import GRID, layout_side
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer

#: The most coefficients that get a covariance, and the most directions in which each class has its own.
MOST_COEFFICIENTS, MOST_DIRECTIONS = 384, 48
#: The deviation of the logarithm of a layout's distance from its class's mean, roughly.
DISTANCE_SPREAD = 0.25


def coefficient_count(width: int) -> int:
    return min(width, MOST_COEFFICIENTS)


def direction_count(width: int) -> int:
    return min(width, MOST_DIRECTIONS)


@dataclass(frozen=True)
class Estimates:
    """Each property needs only the rounds up to the one that it reads. All are float64, on the CPU."""

    release: Release

    @cached_property
    def rough_centre(self) -> Tensor:
        """A first estimate of the mean layout, [1, width]."""
        return _clipped(self._shrunk(rounds.LAYOUT_CENTRE))

    @cached_property
    def radius(self) -> float:
        """How far layouts lie from that. They have norm 1, so its own norm says it."""
        return math.sqrt(max(0.04, 1 - float(self.rough_centre.square().sum())))

    @cached_property
    def centre(self) -> Tensor:
        return _clipped(self.rough_centre + self.radius * self._shrunk(rounds.LAYOUT_OFFSET))

    @cached_property
    def focus(self) -> tuple[Tensor, Tensor]:
        """How layouts are weighted when their class means are taken: a matrix on the chosen coefficients, then factors.

        A row has norm 1, and the noise is the same in every coordinate. So the directions that vary most, which the
        last round measures anyway, are turned down. So are fine detail, and what the centre's symmetry rules out.
        """
        deviations, directions = self.principal
        level = deviations[len(self.scales) - 1]
        matrix = directions * (level / deviations.clamp_min(level)) @ directions.T
        side = layout_side(self.release.recipe.size)
        energy = self.centre.view(-1, side).square().sum(0) + 0.02 / side
        asymmetry = (energy[1::2].sum() / energy[::2].sum()).pow(0.4).clamp(0.25, 1)
        factors = torch.where(torch.arange(side) % 2 == 1, asymmetry, 1) / (1 + (frequencies(side) / side * 1.5) ** 2)
        channels = torch.tensor([1, 0.6, 0.4])[: self.release.recipe.channels, None, None]
        return matrix, (channels * factors).flatten().double()

    @cached_property
    def focused_radius(self) -> float:
        """The usual length of a layout's departure from the centre, so weighted."""
        (matrix, factors), (deviations, directions) = self.focus, self.principal
        amplitudes = self.amplitudes.index_copy(0, self.chosen, (matrix @ directions * deviations).norm(dim=1))
        return self.radius * float((amplitudes * factors).norm())

    @cached_property
    def means(self) -> Tensor:
        """Each class's mean layout, [classes, width]."""
        matrix, factors = self.focus
        departures = self.focused_radius * self._shrunk(rounds.LAYOUT_MEAN) / factors
        departures[:, self.chosen] = torch.linalg.solve(matrix, departures[:, self.chosen].T).T
        return _clipped(self.centre + departures)

    @cached_property
    def traits(self) -> Tensor:
        """A first estimate of each class's mean traits."""
        return self.release.centre(rounds.TRAITS_CENTRE)

    @cached_property
    def spread(self) -> Tensor:
        """Where each class's images vary beyond the leading directions, [classes, GRID²] with a mean square of 1."""
        means = shrink_maps(*self.release.mean(rounds.SPREAD), self.release.proportions(), GRID)
        return GRID * F.normalize(means.clamp_min(0.1 / GRID), dim=1)

    @cached_property
    def amplitudes(self) -> Tensor:
        """How much each coefficient varies, [width] of norm 1. Noise is shrunk towards the mean of its band."""
        mean, noise = self.release.mean(rounds.AMPLITUDES)
        bands = group_means(mean[0], self._groups)
        trust = (
            1 - noise[0].square() / group_means((mean[0] - bands).square(), self._groups).clamp_min(1e-30)
        ).clamp_min(0)
        return F.normalize(
            (bands + trust * (mean[0] - bands)).clamp_min(0.01 / len(bands) ** 0.5) * self._varies, dim=0
        )

    @cached_property
    def chosen(self) -> Tensor:
        """The coefficients that vary most. The noise in a covariance grows with their number."""
        count = min(
            coefficient_count(len(self.amplitudes)), max(16, round(8 / self._noise(rounds.LAYOUT_OUTER) ** 0.5))
        )
        return self.amplitudes.argsort(descending=True, stable=True)[:count]

    @cached_property
    def principal(self) -> tuple[Tensor, Tensor]:
        """The deviations [d] and directions [d, d] of the chosen coefficients, largest first."""
        second, noise = self.release.mean(rounds.LAYOUT_OUTER)
        count = len(self.chosen)
        values, vectors = torch.linalg.eigh(unpack_outer(second[0])[:count, :count])
        values = clean_eigenvalues(values, float(noise))
        # Another machine must find the same directions, and eigh leaves their signs open.
        vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        return ((values / values.sum()).sqrt() * self.amplitudes[self.chosen].norm()).flip(0), vectors.flip(1)

    @cached_property
    def scales(self) -> Tensor:
        """The units of the leading directions, in which each class gets a covariance of its own."""
        noise = self._noise(rounds.CLASS_OUTER) * len(self.release.classes)
        # Where things have no fixed places, the centre is faint, and the room is better left to the traits.
        count = round(2.2 * math.sqrt(float(self.centre.norm()) / noise))
        leading = self.principal[0][: min(direction_count(len(self.amplitudes)), max(4, count))]
        return (leading * leading.square().mean().sqrt()).sqrt()

    @cached_property
    def leading(self) -> Tensor:
        """Those directions as whole layouts, [width, k]."""
        directions = self.principal[1][:, : len(self.scales)]
        return directions.new_zeros(len(self.amplitudes), len(self.scales)).index_copy(0, self.chosen, directions)

    @cached_property
    def class_radius(self) -> float:
        """The usual length of a class's coordinates: its traits, the distance, and the leading directions."""
        return math.sqrt(0.7 * (self.traits.shape[1] + 1) + len(self.scales))

    @cached_property
    def gaussians(self) -> tuple[Tensor, Tensor]:
        """The means [classes, q] of those coordinates, and the symmetric roots [classes, q, q] of their covariances."""
        count, proportions = self.traits.shape[1] + 1 + len(self.scales), self.release.proportions()
        # Classes may differ in their traits and not in their layouts, or the reverse, so each is filtered by itself.
        kinds = (torch.arange(count) > self.traits.shape[1]).long()
        means, noise = self.release.mean(rounds.CLASS_MEAN)
        means = _clipped(shrink_classes(means[:, :count], noise, proportions, kinds))
        second, noise = self.release.mean(rounds.CLASS_OUTER)
        second, blocks = unpack_outer(second)[:, :count, :count], 2 * (kinds[:, None] + kinds) + torch.eye(count).long()
        second = shrink_classes(second.flatten(1), noise / math.sqrt(2), proportions, blocks.flatten()).view_as(second)
        values, vectors = torch.linalg.eigh(second - means[:, :, None] * means[:, None])
        values = values.clamp_min((0.1 * noise * math.sqrt(count / 2)).clamp_max(0.5 / count))
        values = values / values.sum(1, keepdim=True).clamp_min(1)  # Clipped rows lie in the unit ball.
        return self.class_radius * means, self.class_radius * vectors * values.sqrt()[:, None] @ vectors.mT

    @cached_property
    def _groups(self) -> Tensor:
        return spectral_groups(torch.arange(self.release.recipe.channels), layout_side(self.release.recipe.size))

    @cached_property
    def _varies(self) -> Tensor:
        """False for the mean colour, which is a trait."""
        return torch.arange(len(self._groups)) % layout_side(self.release.recipe.size) ** 2 > 0

    def _shrunk(self, view: str) -> Tensor:
        return shrink_classes(*self.release.mean(view), self.release.proportions(view), self._groups) * self._varies

    def _noise(self, view: str) -> float:
        """The noise that a view has, or will have, on a mean over all units."""
        return self.release.noise(view) / float(self.release.counts().sum())


def _clipped(rows: Tensor) -> Tensor:
    return rows / rows.norm(dim=1, keepdim=True).clamp_min(1)
