"""A head that reads an extractor alone, as one linear layer on its raw features: the form that model libraries load.

In training, an image's features x are brought to norm 1, centred and whitened, with a norm of 1 again after each move.
Here the later norms have their usual values, which the released moments give. The length of x is not released, so the
constant term grows with x, along the mean direction m. That length then scales all logits alike, and changes no label.

    logits = A·u + b × (u·m) / ‖m‖²        u = x / its length on public probe images
"""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import ROWS
from vpntk_dist.classifier.rows import Rows, Standardiser
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.precision import probe_images
from vpntk_dist.engine.resampling import enlarged_in_bytes
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer


@dataclass(frozen=True)
class Floors:
    """Noise must not make what we divide by too small. A release stores these with its rows, under `linear`."""

    #: Of a squared norm.
    least_square: float
    #: Of the share of the variance that whitening keeps.
    least_kept: float


class LinearClassifier(Classifier):
    weight: Tensor
    bias: Tensor

    @torch.no_grad()
    def flatten(self, release: Release, floors: Floors) -> None:
        """Work out the layer from the heads of `release`, which it already holds."""
        slopes = []
        biases = []
        for site, rows, head in zip(release.sources, cast(list[Rows], self.rows), self.heads, strict=True):
            mean, spread = _mean_and_spread(cast(Standardiser, rows.parts[0]), site, floors)
            slope = rows.pulled_back(head) / spread
            constant = head[:, -1] * rows.constant + self.prior / len(self.rows) - slope @ mean
            square = mean.square().sum() + floors.least_square
            slopes.append(slope + constant[:, None] * mean / square)
            biases.append(constant * floors.least_square / square)
        side = self.extractor.side
        length = self.extractor(probe_images(side, self.heads.device), [POOLED])[POOLED].norm(dim=1).median()
        del self.extractor  # It is loaded again on whichever device the classifier is then.
        self.register_buffer("weight", torch.stack(slopes).sum(0) / length)
        self.register_buffer("bias", torch.stack(biases).sum(0))
        # A library's preprocessing resizes an image once, so nothing is decoded at more than the extractor's side.
        self.shape = replace(self.shape, size=min(self.shape.size, side))

    def forward(self, images: Tensor) -> Tensor:
        """The extractor sees the pixels that a library's preprocessing would give it."""
        enlarged = enlarged_in_bytes(self.prepared(images), self.extractor.side, self.shape.enlarging)
        return self.pooled(enlarged) @ self.weight.T + self.bias


def open_classifier(release: Release, extractor: str | None = None, balanced: bool = False) -> Classifier:
    """The classifier that users get: linear if the release says so, and otherwise as it was trained."""
    options = next((signal.options for signal in release.recipe.signals if signal.name == ROWS), {})
    if "linear" not in options:
        return Classifier.from_release(release, extractor, balanced)
    classifier = LinearClassifier.from_release(release, extractor, balanced)
    classifier.flatten(release, Floors(**options["linear"]))
    return classifier


def _mean_and_spread(part: Standardiser, release: Release, floors: Floors) -> tuple[Tensor, Tensor]:
    """The mean of the unit features, and their usual distance from it once whitened."""
    mean = torch.zeros(part.centres.shape[1])
    square = torch.tensor(1.0)
    for centre in part.centres:
        mean += centre * square.sqrt()
        square = square * (1 - centre.square().sum()).clamp_min(0)
    if part.part.outer:
        second = unpack_outer(release.mean(part.part.outer)[0][0]).float()
        removed = second.trace() - (part.whitening @ second @ part.whitening).trace()
        square = square * (1 - removed).clamp(floors.least_kept, 1)
    return mean, square.clamp_min(floors.least_square).sqrt()
