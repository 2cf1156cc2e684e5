"""What the noisy sums say about appearance. Later rounds and `fit` read the same estimates.

How many coefficients and directions are modelled follows from the noise on the release's means.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.engine.fitting import denoise
from vpntk_dist.methods.images import rounds
from vpntk_dist.methods.images.canvas import GRID, layout_side
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer

# These three fix the shapes and the units of released tensors, so they are part of the stored format.
#: The most coefficients that get a covariance.
MOST_COEFFICIENTS = 384
#: The most directions in which each class has its own.
MOST_DIRECTIONS = 48
#: The deviation of the logarithm of a layout's distance from its class's mean, roughly.
DISTANCE_SPREAD = 0.25

#: Horizontal frequencies whose cosines a mirror leaves alone, and those that it negates.
_EVEN = slice(0, None, 2)
_ODD = slice(1, None, 2)
_TINY = 1e-30


def coefficient_count(width: int) -> int:
    return min(width, MOST_COEFFICIENTS)


class Principal(NamedTuple):
    """Of the d chosen coefficients, largest first."""

    deviations: Tensor  # [d]
    directions: Tensor  # [d, d], one in each column


class Focus(NamedTuple):
    """Weights for a layout: first a matrix on its d chosen coefficients, then a factor for every coefficient."""

    matrix: Tensor  # [d, d]
    factors: Tensor  # [width]


class ClassGaussians(NamedTuple):
    """Over a class's q coordinates: its traits, the distance from its mean layout, and the leading directions."""

    means: Tensor  # [classes, q]
    roots: Tensor  # [classes, q, q], the symmetric roots of the covariances


@dataclass(frozen=True)
class Estimates:
    """Each property needs only the rounds up to the one that it reads. All are float64, on the CPU."""

    release: Release

    @cached_property
    def tuning(self) -> rounds.Tuning:
        return msgspec.convert(self.release.recipe.view(rounds.LAYOUT_OFFSET).options, rounds.Tuning)

    # After round 1.

    @cached_property
    def rough_centre(self) -> Tensor:
        """A first estimate of the mean layout, [1, width]."""
        return _clipped(self._shrunk(rounds.LAYOUT_CENTRE))

    @cached_property
    def radius(self) -> float:
        """How far layouts lie from that. They have norm 1, so its own norm says it."""
        return math.sqrt(max(self.tuning.least_square_radius, 1 - float(self.rough_centre.square().sum())))

    @cached_property
    def traits(self) -> Tensor:
        """A first estimate of each class's mean traits."""
        return self.release.centre(rounds.TRAITS_CENTRE)

    # After round 2.

    @cached_property
    def centre(self) -> Tensor:
        return _clipped(self.rough_centre + self.radius * self._shrunk(rounds.LAYOUT_OFFSET))

    @cached_property
    def amplitudes(self) -> Tensor:
        """How much each coefficient varies, [width] of norm 1. Noise is shrunk towards the mean of its band."""
        (noisy,), (noise,) = self.release.mean(rounds.AMPLITUDES)
        bands = denoise.group_means(noisy, self._groups)
        scatter = denoise.group_means((noisy - bands).square(), self._groups)
        trust = (1 - noise.square() / scatter.clamp_min(_TINY)).clamp_min(0)
        shrunk = bands + trust * (noisy - bands)
        floor = self.tuning.least_amplitude / len(bands) ** 0.5
        return F.normalize(shrunk.clamp_min(floor) * self._varies, dim=0)

    @cached_property
    def chosen(self) -> Tensor:
        """The coefficients that vary most. The noise in a covariance grows with their number."""
        affordable = round(self.tuning.coefficients / self._noise(rounds.LAYOUT_OUTER) ** 0.5)
        count = min(coefficient_count(len(self.amplitudes)), max(self.tuning.least_coefficients, affordable))
        return self.amplitudes.argsort(descending=True, stable=True)[:count]

    # After round 3.

    @cached_property
    def principal(self) -> Principal:
        (second,), noise = self.release.mean(rounds.LAYOUT_OUTER)
        count = len(self.chosen)
        values, vectors = torch.linalg.eigh(unpack_outer(second)[:count, :count])
        values = denoise.clean_eigenvalues(values, float(noise))
        # Another machine must find the same directions, and eigh leaves their signs open.
        largest_entries = vectors.gather(0, vectors.abs().argmax(0, keepdim=True))
        vectors = vectors * largest_entries.sign()
        deviations = (values / values.sum()).sqrt() * self.amplitudes[self.chosen].norm()
        return Principal(deviations.flip(0), vectors.flip(1))

    @cached_property
    def scales(self) -> Tensor:
        """The units of the leading directions, in which each class gets a covariance of its own."""
        noise = self._noise(rounds.CLASS_OUTER) * len(self.release.classes)
        # Where things have no fixed places, the centre is faint, and the room is better left to the traits.
        affordable = round(self.tuning.directions * math.sqrt(float(self.centre.norm()) / noise))
        count = min(MOST_DIRECTIONS, max(self.tuning.least_directions, affordable))
        leading = self.principal.deviations[:count]
        usual = leading.square().mean().sqrt()
        return (leading * usual).sqrt()

    @cached_property
    def leading(self) -> Tensor:
        """Those directions as whole layouts, [width, k]."""
        directions = self.principal.directions[:, : len(self.scales)]
        return directions.new_zeros(len(self.amplitudes), len(self.scales)).index_copy(0, self.chosen, directions)

    @cached_property
    def focus(self) -> Focus:
        """How layouts are weighted when their class means are taken.

        A row has norm 1, and the noise is the same in every coordinate. So the directions that vary most, which the
        last round measures anyway, are turned down. So are fine detail, and what the centre's symmetry rules out.
        """
        tuning = self.tuning
        side = self._side
        deviations, directions = self.principal
        level = deviations[len(self.scales) - 1]
        matrix = directions * (level / deviations.clamp_min(level)) @ directions.T

        energy = self.centre.view(-1, side).square().sum(0) + tuning.faint_energy / side
        asymmetry = (energy[_ODD].sum() / energy[_EVEN].sum()).pow(tuning.asymmetry_power)
        is_odd = torch.arange(side) % 2 == 1
        by_symmetry = torch.where(is_odd, asymmetry.clamp(tuning.least_asymmetry, 1), 1)
        fineness = 1 + (denoise.frequencies(side) / side * tuning.detail_falloff) ** 2
        by_axis = torch.tensor(tuning.axis_weights)[: self.release.recipe.channels, None, None]
        return Focus(matrix, (by_axis * (by_symmetry / fineness)).flatten().double())

    @cached_property
    def focused_radius(self) -> float:
        """The usual length of a layout's departure from the centre, so weighted."""
        deviations, directions = self.principal
        of_chosen = (self.focus.matrix @ directions * deviations).norm(dim=1)
        amplitudes = self.amplitudes.index_copy(0, self.chosen, of_chosen)
        return self.radius * float((amplitudes * self.focus.factors).norm())

    @cached_property
    def class_radius(self) -> float:
        """The usual length of a class's coordinates: its traits, the distance, and the leading directions."""
        return math.sqrt(self.tuning.trait_variance * self._traits_and_distance + len(self.scales))

    # After round 4.

    @cached_property
    def means(self) -> Tensor:
        """Each class's mean layout, [classes, width]."""
        departures = self.focused_radius * self._shrunk(rounds.LAYOUT_MEAN) / self.focus.factors
        departures[:, self.chosen] = torch.linalg.solve(self.focus.matrix, departures[:, self.chosen].T).T
        return _clipped(self.centre + departures)

    # After round 5.

    @cached_property
    def spread(self) -> Tensor:
        """Where each class's images vary beyond the leading directions, [classes, GRID²] with a mean square of 1."""
        means = denoise.shrink_maps(*self.release.mean(rounds.SPREAD), self.release.proportions(), GRID)
        return GRID * F.normalize(means.clamp_min(self.tuning.least_spread / GRID), dim=1)

    @cached_property
    def gaussians(self) -> ClassGaussians:
        count = self._traits_and_distance + len(self.scales)
        proportions = self.release.proportions()
        # Classes may differ in their traits and not in their layouts, or the reverse, so each is filtered by itself.
        is_layout = (torch.arange(count) >= self._traits_and_distance).long()
        means, noise = self.release.mean(rounds.CLASS_MEAN)
        means = _clipped(denoise.shrink_classes(means[:, :count], noise, proportions, is_layout))

        packed, noise = self.release.mean(rounds.CLASS_OUTER)
        second = unpack_outer(packed)[:, :count, :count]
        blocks = 2 * (is_layout[:, None] + is_layout) + torch.eye(count).long()  # The diagonal is filtered apart.
        shrunk = denoise.shrink_classes(second.flatten(1), noise / math.sqrt(2), proportions, blocks.flatten())
        values, vectors = torch.linalg.eigh(shrunk.view_as(second) - means[:, :, None] * means[:, None])
        floor = (self.tuning.noise_floor * noise * math.sqrt(count / 2)).clamp_max(self.tuning.highest_floor / count)
        values = values.clamp_min(floor)
        values = values / values.sum(1, keepdim=True).clamp_min(1)  # Clipped rows lie in the unit ball.
        roots = self.class_radius * vectors * values.sqrt()[:, None] @ vectors.mT
        return ClassGaussians(self.class_radius * means, roots)

    @property
    def _side(self) -> int:
        return layout_side(self.release.recipe.size)

    @property
    def _traits_and_distance(self) -> int:
        return self.traits.shape[1] + 1

    @cached_property
    def _groups(self) -> Tensor:
        return denoise.spectral_groups(torch.arange(self.release.recipe.channels), self._side)

    @cached_property
    def _varies(self) -> Tensor:
        """False for the mean colour, which is a trait."""
        return torch.arange(len(self._groups)) % self._side**2 > 0

    def _shrunk(self, view: str) -> Tensor:
        means, noise = self.release.mean(view)
        return denoise.shrink_classes(means, noise, self.release.proportions(view), self._groups) * self._varies

    def _noise(self, view: str) -> float:
        """The noise that a view has, or will have, on a mean over all units."""
        return self.release.noise(view) / float(self.release.counts().sum())


def _clipped(rows: Tensor) -> Tensor:
    return rows / rows.norm(dim=1, keepdim=True).clamp_min(1)
