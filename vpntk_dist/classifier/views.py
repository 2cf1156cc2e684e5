"""The signals that the classifier reads, and the views that release its gradients and its confusion counts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.classifier.descent import descend, log_prior
from vpntk_dist.classifier.rounds import Part, design_of
from vpntk_dist.classifier.rows import Rows, Standardiser
from vpntk_dist.classifier.scattering import Scattering
from vpntk_dist.engine.signals import Signal
from vpntk_dist.engine.views import Target, View, one_sided
from vpntk_dist.release.recipe import Recipe, SignalSpec, ViewSpec
from vpntk_dist.release.release import Release
from vpntk_kernels import mean_sums, residual_sums


class Wavelets(Signal):
    """Fixed wavelet features, which need no pretrained weights."""

    costly = True
    compact = True

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.scattering = Scattering(recipe.channels)

    def forward(self, images: Tensor) -> Tensor:
        return self.scattering(images, self.backend)


class Centred(Signal):
    """Unit rows less the released `means`, one after another, and cut to the `leading` coordinates if that is given."""

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.standardiser = Standardiser(shapes[0][0], Part(spec.needs[0], tuple(spec.options["means"])))

    def adapt(self, earlier: Release) -> None:
        self.standardiser.read(earlier)

    def forward(self, rows: Tensor) -> Tensor:
        return self.standardiser(rows)[:, : self.spec.options["leading"]]


class ClassifierRows(Signal):
    """The rows that the classifier's head reads. The options are a `Design`."""

    compact = True

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.rows = Rows(design_of(recipe), [shape[0] for shape in shapes])

    def adapt(self, earlier: Release) -> None:
        self.rows.read(earlier)

    def forward(self, *signals: Tensor) -> Tensor:
        return self.rows(*signals)


class Residual(View):
    """One step of the classifier: each sample's clipped gradient, at the head that the earlier steps left.

    Row c of its sums is the gradient of the head's row c, to which every sample adds. They have no derivative.
    """

    matched = False
    unbatched = True
    head: Tensor
    class_weights: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = self.width
        self.clip = 1.0
        self.register_buffer("head", None)
        self.register_buffer("class_weights", None)

    def adapt(self, earlier: Release) -> None:
        state = descend(earlier, self.width, self.spec.options["step"])
        self.head = state.ahead().float()
        self.clip = state.schedule.clip
        self.class_weights = state.weights.float()

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        weights = target.weights * self.class_weights[target.groups]
        return residual_sums(
            rows, target.groups, weights, self.head, self.clip, backend=target.backend, dtype=torch.float64
        )

    def by_row(self, rows: Tensor, labels: Tensor) -> Tensor:
        """What each row adds at weight 1, but for rounding: [n, classes × dim]. It is for attacks, not for releases."""
        residuals = (rows @ self.head.T).softmax(1) - F.one_hot(labels, len(self.head))
        gradients = (residuals[:, :, None] * rows[:, None]).flatten(1)
        return gradients * (self.class_weights[labels] / gradients.norm(dim=1).clamp_min(self.clip))[:, None]


class Confusion(View):
    """For each class, how many of its units the finished classifier puts into each class."""

    matched = False
    head: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = spec.options["classes"]
        self.register_buffer("head", None)

    def adapt(self, earlier: Release) -> None:
        self.head = descend(earlier, self.width).finished(log_prior(earlier)).float()

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        votes = (rows @ self.head.T).argmax(1, keepdim=True) == torch.arange(self.dim, device=rows.device)
        return mean_sums(votes.float(), target.groups, target.weights, target.count, backend=target.backend)
