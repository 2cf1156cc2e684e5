"""`evaluate`: train a classifier on a synthetic set, and score it on real images."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vpntk_dist.commands import command
from vpntk_dist.commands.evaluate_settings import FROM_SCRATCH, EvaluateResult, EvaluateSettings
from vpntk_dist.commands.inspection import inspect
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json
from vpntk_dist.engine import features_file
from vpntk_dist.engine.presets import NO_EXTRACTOR
from vpntk_dist.engine.sampling import FOLDERS
from vpntk_dist.engine.views import unit
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.evaluation import cnn, resnet
from vpntk_dist.evaluation import fidelity as closeness
from vpntk_dist.evaluation.image_sets import feature_rows, opened, pixel_rows
from vpntk_dist.evaluation.intervals import intervals
from vpntk_dist.evaluation.linear import linear_scores
from vpntk_dist.evaluation.metrics import classification
from vpntk_dist.evaluation.overlap import Overlap, find_overlap
from vpntk_dist.evaluation.spool import spooled
from vpntk_dist.release.recipe import ExtractorSpec
from vpntk_dist.release.release import parse_description
from vpntk_shards import Reading, ShardSet, decode_square

logger = logging.getLogger("vpntk")
PROBE, PROBE_SIDE = "timm/resnet18.a1_in1k", 64
#: The side at which `linear` takes pixels, when it has no extractor.
PIXEL_SIDE = 16
LABEL = "PRIVATE: these scores were measured on real data, and are outside the guarantee."


class _Predictions(NamedTuple):
    """For each readable test image: its class probabilities, its label and its place in the test set."""

    scores: Tensor
    labels: Tensor
    places: Tensor
    classes: Sequence[str]
    size: int
    classifier: str
    extractor: str | None = None


@command(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> EvaluateResult:
    """Train on `synthetic` by a fixed recipe, and score once on `test`. Classes are matched by name.

    Either may be shards or class folders. Real training shards in place of `synthetic` give real data's score.
    """
    synthetic = Path(settings.synthetic)
    with ExitStack() as stack:
        is_features = (synthetic / features_file.DESCRIPTION).exists()
        made = None if is_features else stack.enter_context(opened(settings.synthetic))
        release = _release_behind(synthetic, made)
        reading = made.manifest.reading if made and not release else Reading.from_json(release.get("reading"))
        real = stack.enter_context(opened(settings.test, "test", reading))
        _compare_readings(reading, real)
        overlap = None
        if settings.train:
            overlap = find_overlap(stack.enter_context(opened(settings.train, reading=reading)), real)
        if made is None:
            return EvaluateResult(_result(_on_features(synthetic, real, settings), overlap))
        size = settings.size or (parse_description(release, synthetic)[0].size if release else _side(made))
        space = _fidelity_space(settings.fidelity_extractor) if settings.fidelity else None
        result = _result(_on_images(made, real, size, settings), overlap)
        return EvaluateResult(result, fidelity=space and closeness.of_sets(made, real, size, settings.fidelity, space))


def evaluate_real(train: str | Path, synthetic: Path, *, test: str | Path, **options: Any) -> Json:
    """What `evaluate(synthetic, test=test, **options)` scores when real images take the synthetic set's place."""
    recipe, _, _ = parse_description(inspect(synthetic)["release"], synthetic)
    if not (synthetic / features_file.DESCRIPTION).exists():
        options.update(size=options.get("size") or recipe.size, fidelity=0)
        return evaluate(train, test=test, train=train, **options)
    assert recipe.extractor is not None
    with opened(train) as made, opened(test, "test") as real:
        found = _probe(made, real, recipe.size, recipe.extractor, options.get("extractor"), options.get("cache"))
        return _result(found, find_overlap(made, real))


def _on_features(folder: Path, real: ShardSet, settings: EvaluateSettings) -> _Predictions:
    if settings.classifier in FROM_SCRATCH:
        raise UserError(f"{folder} holds feature vectors, and a CNN needs images. Use --classifier linear.")
    made = features_file.FeatureSet.load(folder)
    recipe, _, classes = parse_description(made.release, folder)
    assert recipe.extractor is not None
    if settings.size not in (None, recipe.size):
        raise UserError(f"{folder} holds the features of images at {recipe.size} px. Leave --size out.")
    if settings.extractor == NO_EXTRACTOR:
        raise UserError(
            f"{folder} holds features of {recipe.extractor.name}, so the test images must pass through it too. "
            "Leave --extractor out."
        )
    indices = class_indices(classes, real)
    test = feature_rows(real, recipe.size, recipe.extractor, settings.extractor, settings.cache)
    scores = linear_scores(made.features, made.labels, unit(test.values - made.centre), len(classes))
    return _Predictions(
        scores, indices[test.labels], test.places, classes, recipe.size, "linear", recipe.extractor.name
    )


def _on_images(made: ShardSet, real: ShardSet, size: int, settings: EvaluateSettings) -> _Predictions:
    if settings.classifier != "linear":
        return _from_scratch(made, real, size, settings.classifier or "cnn", settings.seed)
    if settings.extractor == NO_EXTRACTOR:
        return _on_pixels(made, real, min(size, PIXEL_SIDE))
    weights = find_weights(settings.extractor or PROBE)
    spec = ExtractorSpec(weights.name, weights.sha256, max(size, PROBE_SIDE))
    return _probe(made, real, size, spec, weights, settings.cache)


def _probe(
    made: ShardSet,
    real: ShardSet,
    size: int,
    spec: ExtractorSpec,
    weights: Weights | str | None,
    cache: str | Path | None,
) -> _Predictions:
    classes = made.manifest.classes
    indices = class_indices(classes, real)
    test, train = (feature_rows(shards, size, spec, weights, cache) for shards in (real, made))
    scores = linear_scores(train.values, train.labels, test.values, len(classes))
    return _Predictions(scores, indices[test.labels], test.places, classes, size, "linear", spec.name)


def _on_pixels(made: ShardSet, real: ShardSet, size: int) -> _Predictions:
    classes = made.manifest.classes
    indices = class_indices(classes, real)
    test, train = pixel_rows(real, size), pixel_rows(made, size)
    # Values lie in [−1, 1] / √width, so that no row's norm passes 1.
    seen, unseen = (rows.values.flatten(1).div(127.5).sub_(1).div_(size * 3**0.5) for rows in (train, test))
    scores = linear_scores(seen, train.labels, unseen, len(classes))
    return _Predictions(scores, indices[test.labels], test.places, classes, size, "linear")


def _from_scratch(made: ShardSet, real: ShardSet, size: int, classifier: str, seed: int) -> _Predictions:
    classes, size = made.manifest.classes, min(max(size, cnn.LEAST_SIDE), cnn.LARGEST_SIDE)
    indices = class_indices(classes, real)
    recipe = resnet.resnet_scores if classifier == "resnet" else cnn.cnn_scores
    with spooled(real, size) as test, spooled(made, size) as train:
        scores = recipe(train, train.labels, test, len(classes), seed, Ranks.alone())
    return _Predictions(scores, indices[test.labels], test.places, classes, size, classifier)


def _fidelity_space(extractor: str | None) -> Weights | None:
    try:
        return None if extractor == NO_EXTRACTOR else find_weights(extractor or closeness.EXTRACTOR)
    except UserError:
        if extractor is not None:
            raise
        logger.warning("%s is not available, so fidelity is skipped. See --fidelity-extractor.", closeness.EXTRACTOR)
        return None


def _result(found: _Predictions, overlap: Overlap | None) -> Json:
    result = score(found.scores, found.labels, found.classes) | {
        "classifier": found.classifier,
        "trained": "through a pretrained extractor" if found.extractor else "from scratch",
        "extractor": found.extractor,
        "size": found.size,
    }
    if overlap is not None:
        apart = ~overlap.shared[found.places]
        rest = score(found.scores[apart], found.labels[apart], found.classes) if 0 < apart.sum() < len(apart) else None
        result |= {"overlap": overlap.counts | {"without": rest}, "copies": overlap.copies}
    return result | {"private": LABEL}


def score(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> Json:
    """Every measure of class probabilities [n, classes], each with its interval."""
    measures = classification(scores, labels, classes)
    return measures | {"intervals": intervals(scores, labels, classes), "test_images": len(labels)}


def class_indices(classes: Sequence[str], real: ShardSet) -> Tensor:
    """Each of the test set's classes, as an index into `classes`."""
    if unknown := [name for name in real.manifest.classes if name not in classes]:
        raise UserError(
            f"The test set has the class {unknown[0]!r}, and the training set has not. "
            "Pack both with the same --task or --classes."
        )
    return torch.tensor([classes.index(name) for name in real.manifest.classes])


def _release_behind(location: Path, shards: ShardSet | None) -> Json:
    """The description of the release that a set was made from. Empty for real images."""
    if shards is None:
        return read_json(location / features_file.DESCRIPTION, "feature set", ["release"])["release"]
    if (location / FOLDERS).exists():
        return read_json(location / FOLDERS, "synthetic folders").get("release") or {}
    return shards.manifest.extra.get("release") or {}


def _compare_readings(reading: Reading, real: ShardSet) -> None:
    theirs = replace(real.manifest.reading, grey=reading.grey and real.manifest.grey)
    if differing := [f"--{name}" for name, value in reading.as_json().items() if value != theirs.as_json()[name]]:
        logger.warning(
            "The test images were packed with another %s than the training images, which may lower the scores.",
            " and ".join(differing),
        )


def _side(shards: ShardSet) -> int:
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    images = (decode_square(sample.data, cnn.LARGEST_SIDE) for sample in samples)
    return next((len(image) for image in images if image is not None), cnn.LARGEST_SIDE)
