"""The mean of an image's coordinates within its class: traits, distance from the mean layout, leading directions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.appearance.estimates import DISTANCE_SPREAD, MOST_DIRECTIONS, Estimates
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.views import View, unit
from vpntk_dist.embedding.views.mean import Mean

#: The most traits that an image has.
_TRAITS = 16


class ClassCoordinates(View):
    """Its width is fixed in advance. Where the noise allows fewer directions, zeros take the others' places."""

    traits: Tensor
    means: Tensor
    projection: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, (_TRAITS + 1 + MOST_DIRECTIONS,), seed)
        self.shape = shape
        for name in ("traits", "means", "projection"):
            self.register_buffer(name, None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.traits, self.means = estimates.traits.float(), estimates.means.float()
        self.projection = (estimates.leading / estimates.scales).float()
        self.usual_distance, self.radius = estimates.radius, estimates.class_radius

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        traits, layouts = signal.tensor_split([self.traits.shape[1]], 1)
        departures = layouts - self.means[labels]
        distances = (departures.norm(dim=1, keepdim=True) / self.usual_distance).clamp_min(0.01).log() / DISTANCE_SPREAD
        rows = torch.cat([traits - self.traits[labels], distances, unit(departures) @ self.projection], 1)
        return F.pad(rows, (0, self.width - rows.shape[1]))

    def scaled(self, rows: Tensor) -> Tensor:
        return rows / self.radius


class ClassMean(ClassCoordinates, Mean):
    pass


PLUGIN = ClassMean
