"""The signals and the views from which the classes' appearance is estimated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.engine.fitting.denoise import cosine_basis
from vpntk_dist.engine.signals import Signal
from vpntk_dist.engine.views import Mean, Outer, View, one_sided, unit
from vpntk_dist.methods.images.canvas import GRID, Canvas, layout_side
from vpntk_dist.methods.images.estimates import DISTANCE_SPREAD, MOST_DIRECTIONS, Estimates, coefficient_count
from vpntk_dist.release.recipe import Recipe, SignalSpec, ViewSpec
from vpntk_dist.release.release import Release

#: The most traits that an image has.
_MOST_TRAITS = 16


class Layout(Signal):
    """Where things are in an image, whatever its colour and contrast."""

    compact = True

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.canvas = Canvas(recipe.size, recipe.channels)

    def forward(self, images: Tensor) -> Tensor:
        return self.canvas.layout(images)


class Traits(Layout):
    """An image's colour and texture, wherever things lie in it."""

    def forward(self, images: Tensor) -> Tensor:
        return self.canvas.traits(images)


class Appearance(Signal):
    """An image's traits, and then its layout."""

    needs = ("traits", "layout")
    kept = False

    def forward(self, traits: Tensor, layout: Tensor) -> Tensor:
        return torch.cat([traits, layout], 1)


class LayoutOffset(Mean):
    """Layouts less their first released centre, in units of their usual distance from it."""

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.centre = estimates.rough_centre.float()
        self.radius = estimates.radius

    def scaled(self, rows: Tensor) -> Tensor:
        assert self.centre is not None
        return (rows - self.centre) / self.radius


class LayoutAmplitudes(LayoutOffset):
    """How far each coefficient of a layout lies from the released centre. No entry is negative."""

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def scaled(self, rows: Tensor) -> Tensor:
        return unit(super().scaled(rows)).abs()


class LayoutOuter(Outer):
    """The second moment of a layout's departure from the centre, in the coefficients that vary most.

    Its size is fixed in advance. Where the noise allows fewer coefficients, zeros take the others' places.
    """

    chosen: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, (coefficient_count(shape[0]),), seed)
        self.shape = shape
        self.register_buffer("chosen", None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.chosen = estimates.chosen
        self.centre = estimates.centre[:, self.chosen].float()

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        assert self.centre is not None
        return F.pad(signal.index_select(1, self.chosen) - self.centre, (0, self.width - len(self.chosen)))


class LayoutMean(Mean):
    """Layouts less their centre, weighted so that the noise hides the least of the classes' differences."""

    chosen: Tensor
    matrix: Tensor
    factors: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        for name in ("chosen", "matrix", "factors"):
            self.register_buffer(name, None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.chosen = estimates.chosen
        self.centre = estimates.centre.float()
        self.matrix = estimates.focus.matrix.float()
        self.factors = (estimates.focus.factors / estimates.focused_radius).float()

    def scaled(self, rows: Tensor) -> Tensor:
        assert self.centre is not None
        rows = rows - self.centre
        return rows.index_copy(1, self.chosen, rows.index_select(1, self.chosen) @ self.matrix) * self.factors


class ClassCoordinates(View):
    """An image's coordinates within its class: traits, distance from the mean layout, leading directions.

    Its width is fixed in advance. Where the noise allows fewer directions, zeros take the others' places.
    """

    traits: Tensor
    means: Tensor
    projection: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, (_MOST_TRAITS + 1 + MOST_DIRECTIONS,), seed)
        self.shape = shape
        for name in ("traits", "means", "projection"):
            self.register_buffer(name, None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.traits = estimates.traits.float()
        self.means = estimates.means.float()
        self.projection = (estimates.leading / estimates.scales).float()
        self.usual_distance = estimates.radius
        self.least_distance = estimates.tuning.least_distance
        self.radius = estimates.class_radius

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        traits, layouts = signal.tensor_split([self.traits.shape[1]], 1)
        departures = layouts - self.means[labels]
        distances = (departures.norm(dim=1, keepdim=True) / self.usual_distance).clamp_min(self.least_distance)
        along_leading = unit(departures) @ self.projection
        rows = torch.cat([traits - self.traits[labels], distances.log() / DISTANCE_SPREAD, along_leading], 1)
        return F.pad(rows, (0, self.width - rows.shape[1]))

    def scaled(self, rows: Tensor) -> Tensor:
        return rows / self.radius


class ClassMean(ClassCoordinates, Mean):
    """The mean of an image's coordinates within its class."""


class ClassOuter(ClassCoordinates, Outer):
    """The second moment of an image's coordinates within its class."""


class Spread(Mean):
    """Where a layout departs from its class's mean, beyond the leading directions. No entry is negative."""

    means: Tensor
    leading: Tensor
    basis: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, (GRID**2,), seed)
        self.shape = shape
        for name in ("means", "leading", "basis"):
            self.register_buffer(name, None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.means = estimates.means.float()
        self.leading = estimates.leading.float()
        self.basis = cosine_basis(layout_side(earlier.recipe.size))

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        side = len(self.basis)
        departures = signal - self.means[labels]
        rest = departures - departures @ self.leading @ self.leading.T
        maps = self.basis.T @ rest.unflatten(1, (-1, side, side)) @ self.basis
        return F.adaptive_avg_pool2d(maps.square().sum(1), GRID).sqrt().flatten(1)
