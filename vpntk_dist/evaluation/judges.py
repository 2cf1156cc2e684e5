"""The judges: each is trained on one set by a fixed recipe, and gives the class probabilities of real test images.

All ranks share the reading, the feature extraction and the scoring. Rank 0 trains, so no score depends on their number.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.drawing.features_file import FeatureSet
from vpntk_dist.engine.views import unit
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.evaluation.cnn import train_cnn
from vpntk_dist.evaluation.finetune import train_pretrained
from vpntk_dist.evaluation.image_sets import (
    Rows,
    Spool,
    as_bytes,
    feature_rows,
    pixel_batches,
    pixel_rows,
    spooled,
    whole_set,
)
from vpntk_dist.evaluation.resnet import train_resnet
from vpntk_dist.release.recipe import NO_EXTRACTOR, ExtractorSpec
from vpntk_shards import ShardSet

#: What `linear` and `finetune` start from, unless another model is named.
PRETRAINED = "timm/resnet18.a1_in1k"
#: For the images of a release that has seen that one.
OTHER_PRETRAINED = "timm/resnet50.a1_in1k"
#: `linear` enlarges smaller images to this side for its extractor. Without one, it takes pixels at the second or less.
PROBE_SIDE = 96
PIXEL_SIDE = 16
#: The sides between which the networks that are trained from scratch take images, and the most for `finetune`.
LEAST_SIDE = 8
LARGEST_SIDE = 64
LARGEST_PRETRAINED_SIDE = 224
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
    #: The pretrained model that it starts from, and where that is if its name is not enough.
    extractor: ExtractorSpec | None = None
    weights: Weights | str | None = None
    seed: int = 0
    cache: str | Path | None = None

    @staticmethod
    def of_images(
        name: str, test: ShardSet, size: int, ranks: Ranks, extractor: str | None, seed: int, cache: str | Path | None
    ) -> "Judge":
        weights = ranks.each(lambda: pretrained_weights(name, extractor))
        if weights is None:
            side = min(size, PIXEL_SIDE) if name == "linear" else min(max(size, LEAST_SIDE), LARGEST_SIDE)
            return Judge(name, test, side, ranks, seed=seed)
        side = size if name == "linear" else min(size, LARGEST_PRETRAINED_SIDE)
        spec = ExtractorSpec(weights.name, weights.sha256, max(side, PROBE_SIDE))
        return Judge(name, test, side, ranks, spec, weights, seed, cache)

    def trained_on(self, images: ShardSet) -> Predictions:
        classes = images.manifest.classes
        indices = self.ranks.main(lambda: class_indices(classes, self.test))
        if self.name == "linear":
            train = self._features(images)
            test = self._regression(train.values, train.labels, self._test_features, len(classes))
        else:
            test = self._network(images)
        return Predictions(test.values, indices[test.labels], test.places, classes)

    def trained_on_features(self, made: FeatureSet) -> Predictions:
        classes = made.release["classes"]
        indices = self.ranks.main(lambda: class_indices(classes, self.test))
        test = self._test_features
        if self.ranks.is_main:
            test = test._replace(values=unit(test.values - made.centre))
        test = self._regression(made.features, made.labels, test, len(classes))
        return Predictions(test.values, indices[test.labels], test.places, classes)

    @cached_property
    def _test_features(self) -> Rows:
        return self._features(self.test)

    def _features(self, images: ShardSet) -> Rows:
        if self.extractor is not None:
            return feature_rows(images, self.size, self.extractor, self.weights, self.cache, self.ranks)
        rows = pixel_rows(images, self.size, ranks=self.ranks)
        width = 3 * self.size**2
        return rows._replace(values=rows.values.reshape(-1, width).div(127.5).sub_(1).div_(width**0.5))

    def _regression(self, features: Tensor, labels: Tensor, test: Rows, classes: int) -> Rows:
        if not self.ranks.is_main:
            return test
        return test._replace(values=linear_scores(features, labels, test.values, classes))

    def _network(self, images: ShardSet) -> Rows:
        device = self.ranks.device

        def train(spool: Spool) -> nn.Module:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(seeds.derive(self.name, self.seed))
                return self._recipe(spool, len(images.manifest.classes), Ranks.alone()).eval().cpu()

        with spooled(images, self.size, self.ranks) as spool:
            network = self.ranks.main(lambda: train(spool)).requires_grad_(False).to(device)
        batches = pixel_batches(self.test, self.size, self.ranks, lambda pixels: network(as_bytes(pixels).to(device)))
        return whole_set(self.test, batches, self.ranks)

    @property
    def _recipe(self) -> Callable[[Spool, int, Ranks], nn.Module]:
        if isinstance(self.weights, Weights):
            return partial(train_pretrained, self.weights)
        return train_resnet if self.name == "resnet" else train_cnn


def classifier_predictions(classifier: Classifier, classes: Sequence[str], test: ShardSet, ranks: Ranks) -> Predictions:
    """What a release's own classifier says of the test images."""
    classifier.to(ranks.device)

    @torch.no_grad()
    def probabilities(pixels: Tensor) -> Tensor:
        return classifier(pixels.to(ranks.device)).softmax(1)

    rows = whole_set(test, pixel_batches(test, classifier.shape.size, ranks, probabilities), ranks)
    return Predictions(rows.values, class_indices(classes, test)[rows.labels], rows.places, classes)


def unseen_model(seen: Collection[str | None]) -> str:
    """A pretrained model to judge with, which is not among a release's extractors."""
    return OTHER_PRETRAINED if PRETRAINED in seen else PRETRAINED


def pretrained_weights(judge: str, extractor: str | None) -> Weights | None:
    """What a judge of images starts from. None if it is trained from scratch."""
    if judge == "finetune" and extractor == NO_EXTRACTOR:
        raise UserError("--classifier finetune starts from a pretrained model. Leave --extractor none out.")
    if judge not in ("linear", "finetune") or extractor == NO_EXTRACTOR:
        return None
    return find_weights(extractor or PRETRAINED)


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
