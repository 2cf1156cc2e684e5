"""The judges: each is trained on one set by a fixed recipe, and gives the class probabilities of real test images.

All ranks share the reading, the feature extraction and the scoring. Rank 0 trains, so no score depends on their number.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.drawing.features_file import FeatureSet
from vpntk_dist.engine.views import unit
from vpntk_dist.engine.weights import Weights
from vpntk_dist.evaluation import cnn, finetune, resnet
from vpntk_dist.evaluation.image_sets import (
    Rows,
    Spool,
    as_bytes,
    feature_rows,
    pixel_batches,
    pixel_rows,
    whole_batches,
    whole_set,
)
from vpntk_dist.evaluation.pretrained import Pretrained
from vpntk_dist.release.recipe import Recipe
from vpntk_shards import ShardSet

#: Without an extractor, `linear` takes pixels at this side or less.
PIXEL_SIDE = 16
#: The sides between which the networks that are trained from scratch take images.
LEAST_SIDE = 8
LARGEST_SIDE = 64
FROM_SCRATCH = {"cnn": cnn, "resnet": resnet}
#: Features have norm 1 at most, so one strength of penalty suits every extractor.
_INVERSE_PENALTY = 10
_ITERATIONS = 300


class Predictions(NamedTuple):
    """For each readable test image: its class probabilities, its class, and its place in the test set. On rank 0."""

    scores: Tensor
    labels: Tensor
    places: Tensor
    classes: Sequence[str]


@dataclass
class Judge:
    name: str
    test: ShardSet
    #: The side at which it is given images.
    size: int
    ranks: Ranks
    #: The model that it starts from.
    pretrained: Pretrained | None = None
    seed: int = 0

    def describe(self) -> Json:
        trained = "through a pretrained extractor" if self.name == "linear" else "from pretrained weights"
        return {
            "classifier": self.name,
            "trained": trained if self.pretrained else "from scratch",
            "extractor": self.pretrained and self.pretrained.weights.name,
            "size": self.size,
        }

    def trained_on(self, images: ShardSet, only: Tensor | None = None) -> Predictions:
        """On all these images, or on those at the places `only`."""
        classes = images.manifest.classes
        indices = self.ranks.main(lambda: class_indices(classes, self.test))
        if self.name == "linear":
            train = self._features(images, only)
            test = self._regression(train.values, train.labels, self._test_features, len(classes))
        else:
            test = self._network(images, only)
        return Predictions(test.values, indices[test.labels], test.places, classes)

    @cached_property
    def _test_features(self) -> Rows:
        return self._features(self.test)

    def _features(self, images: ShardSet, only: Tensor | None = None) -> Rows:
        if self.pretrained:
            rows = self.pretrained.features(images, only)
            return rows._replace(values=unit(rows.values)) if self.ranks.is_main else rows
        rows = pixel_rows(images, self.size, only, self.ranks)
        width = 3 * self.size**2
        return rows._replace(values=rows.values.reshape(-1, width).div(127.5).sub_(1).div_(width**0.5))

    def _regression(self, features: Tensor, labels: Tensor, test: Rows, classes: int) -> Rows:
        if not self.ranks.is_main:
            return test
        return test._replace(values=linear_scores(features, labels, test.values, classes))

    def _network(self, images: ShardSet, only: Tensor | None) -> Rows:
        device = self.ranks.device
        with tempfile.TemporaryFile() as file:
            spool = Spool(images, self._batches(images, only), self.size, only, file, self.ranks)
            network = self.ranks.main(lambda: self._trained(spool, len(images.manifest.classes)))
        network.requires_grad_(False).to(device)

        def probabilities(pixels: Tensor) -> Tensor:
            if self.pretrained:
                return finetune.logits_of(network, pixels).softmax(1).cpu()
            return network(pixels.to(device)).cpu()

        return whole_set(self.test, self._batches(self.test, None, probabilities), self.ranks)

    def _batches(
        self, images: ShardSet, only: Tensor | None, through: Callable[[Tensor], Tensor] = Tensor.contiguous
    ) -> Iterator[Rows]:
        """What `through` makes of uint8 images [n, size, size, 3]."""
        if self.pretrained:
            return whole_batches(images, self.pretrained.pixels, only, self.ranks, through)
        return pixel_batches(images, self.size, self.ranks, lambda pixels: through(as_bytes(pixels)), only)

    def _trained(self, spool: Spool, classes: int) -> nn.Module:
        ranks = Ranks.alone()
        with seeds.seeded(seeds.derive(self.name, self.seed), ranks.device), seeds.repeatable():
            training = start_training(self.name, self.pretrained, spool, classes, self.seed, ranks.device)
            with ranks.progress(self.name, training.length, "step") as progress:
                for _ in training.steps:
                    progress.update()
        return training.network.eval().cpu()


@dataclass
class FeatureJudge:
    """`linear`, for feature vectors. The test images pass through the extractor as the release's own did."""

    test: ShardSet
    recipe: Recipe
    ranks: Ranks
    #: Where the extractor is, if its name is not enough.
    weights: str | None
    cache: str | Path | None
    name = "linear"

    def describe(self) -> Json:
        assert self.recipe.extractor is not None
        about = {"classifier": self.name, "trained": "through a pretrained extractor"}
        return about | {"extractor": self.recipe.extractor.name, "size": self.recipe.size}

    def trained_on(self, images: ShardSet, only: Tensor | None = None) -> Predictions:
        train = self._features(images)
        kept = slice(None) if only is None else torch.isin(train.places, only)
        return self._predictions(train.values[kept], train.labels[kept], images.manifest.classes)

    def trained_on_features(self, made: FeatureSet, only: Tensor | None) -> Predictions:
        kept = slice(None) if only is None else only
        return self._predictions(made.features[kept], made.labels[kept], made.release["classes"], made.centre)

    @cached_property
    def _test_features(self) -> Rows:
        return self._features(self.test)

    def _features(self, images: ShardSet) -> Rows:
        assert self.recipe.extractor is not None
        return feature_rows(images, self.recipe.size, self.recipe.extractor, self.weights, self.cache, self.ranks)

    def _predictions(
        self, features: Tensor, labels: Tensor, classes: Sequence[str], centre: Tensor | float = 0
    ) -> Predictions:
        indices = self.ranks.main(lambda: class_indices(classes, self.test))
        scores, truths, places = self._test_features
        if self.ranks.is_main:
            scores = linear_scores(features, labels, unit(scores - centre), len(classes))
        return Predictions(scores, indices[truths], places, classes)


class Training(NamedTuple):
    network: nn.Module
    #: Each turn of this trains the network by a step.
    steps: Iterator[object]
    length: int


def start_training(
    name: str, pretrained: Pretrained | None, images: Any, classes: int, seed: int, device: torch.device
) -> Training:
    """`images` are a `Spool`, or anything that is indexed and labelled like one."""
    if pretrained:
        model = timm_model(pretrained.weights, classes).to(device)
        steps = finetune.training(model, images.__getitem__, images.labels, seed)
        return Training(model, steps, finetune.steps_for(len(images)))
    recipe = FROM_SCRATCH[name]
    network = recipe.new_network(classes).to(device, memory_format=torch.channels_last)
    return Training(recipe.scoring(network), recipe.training(network, images, device), recipe.STEPS)


def timm_model(weights: Weights, classes: int) -> nn.Module:
    try:
        return finetune.new_model(str(weights.folder), classes)
    except Exception:  # timm raises many kinds of error for a folder that it cannot read.
        raise UserError(
            f"--classifier finetune needs a timm classifier, and {weights.folder} cannot be loaded as one. "
            "Give one such as timm/resnet18.a1_in1k as --extractor, or use --classifier linear."
        ) from None


def side_from_scratch(name: str, size: int) -> int:
    """The side at which a judge with no pretrained model takes a set of that size."""
    return min(size, PIXEL_SIDE) if name == "linear" else min(max(size, LEAST_SIDE), LARGEST_SIDE)


def classifier_predictions(classifier: Classifier, classes: Sequence[str], test: ShardSet, ranks: Ranks) -> Predictions:
    """What a release's own classifier says of the test images."""
    classifier.to(ranks.device)

    @torch.no_grad()
    def probabilities(pixels: Tensor) -> Tensor:
        return classifier(pixels.to(ranks.device)).softmax(1)

    shape = classifier.shape
    rows = whole_set(test, pixel_batches(test, shape.size, ranks, probabilities, extractor=shape.extractor), ranks)
    return Predictions(rows.values, class_indices(classes, test)[rows.labels], rows.places, classes)


def linear_scores(train: Tensor, labels: Tensor, test: Tensor, classes: int) -> Tensor:
    """The class probabilities of `test`, by logistic regression."""
    scores = torch.zeros(len(test), classes)
    present = labels.unique()
    if len(present) == 1:
        return scores.index_fill_(1, present, 1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=_INVERSE_PENALTY, max_iter=_ITERATIONS).fit(train.numpy(), labels.numpy())
    scores[:, present] = torch.from_numpy(model.predict_proba(test.numpy())).float()
    return scores


def class_indices(classes: Sequence[str], real: ShardSet) -> Tensor:
    """Each of the test set's classes, as an index into `classes`."""
    if unknown := [name for name in real.manifest.classes if name not in classes]:
        raise UserError(
            f"The test set has the class {unknown[0]!r}, and the training set has not. "
            "Pack both with the same --task or --classes."
        )
    return torch.tensor([classes.index(name) for name in real.manifest.classes])
