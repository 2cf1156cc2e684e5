"""`evaluate`: train a classifier on a synthetic set, and score it on real images."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vpntk_dist.api import command
from vpntk_dist.api.evaluate import EvaluateResult, EvaluateSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json
from vpntk_dist.embedding.recipe import ExtractorSpec
from vpntk_dist.embedding.release import parse_description
from vpntk_dist.embedding.views import unit
from vpntk_dist.embedding.weights import Weights, find_weights
from vpntk_dist.evaluation import cnn
from vpntk_dist.evaluation import fidelity as closeness
from vpntk_dist.evaluation.image_sets import load_features, load_pixels, opened
from vpntk_dist.evaluation.linear import linear_scores
from vpntk_dist.evaluation.metrics import classification
from vpntk_dist.synthesis import features_file
from vpntk_dist.synthesis.sample import FOLDERS
from vpntk_dist.workflows.inspection import inspect
from vpntk_shards import ShardSet, decode_square

logger = logging.getLogger("vpntk")
PROBE, PROBE_SIDE = "timm/resnet18.a1_in1k", 64
LABEL = "PRIVATE: these scores were measured on real data, and are outside the guarantee."


@command(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> EvaluateResult:
    """Train on `synthetic` by a fixed recipe, and score once on `test`. Classes are matched by name.

    Either may be shards or class folders. Real training shards in place of `synthetic` give real data's score.
    """
    synthetic, test, classifier, size = settings.synthetic, settings.test, settings.classifier, settings.size
    extractor, fidelity, cache = settings.extractor, settings.fidelity, settings.cache
    with opened(test) as real:
        if (Path(synthetic) / features_file.DESCRIPTION).exists():
            if classifier == "cnn":
                raise UserError(f"{synthetic} holds feature vectors, and a CNN needs images. Use --classifier linear.")
            return EvaluateResult(_on_features(Path(synthetic), real, size, extractor, cache))
        with opened(synthetic) as made:
            size = size or _side(made, Path(synthetic))
            space = _fidelity_space(settings.fidelity_extractor) if fidelity else None
            if classifier == "linear":
                result = _through_extractor(made, real, size, extractor or PROBE, cache)
            else:
                result = _from_scratch(made, real, size, settings.seed)
            return EvaluateResult(result, fidelity=space and _fidelity(made, real, size, fidelity, space))


def evaluate_real(train: str | Path, synthetic: Path, *, test: str | Path, **options: Any) -> Json:
    """What `evaluate(synthetic, test=test, **options)` scores when real images take the synthetic set's place."""
    recipe, _, _ = parse_description(inspect(synthetic)["release"], synthetic)
    if not (synthetic / features_file.DESCRIPTION).exists():
        options.update(size=options.get("size") or recipe.size, fidelity=0)
        return evaluate(train, test=test, **options)
    assert recipe.extractor is not None
    with opened(train) as made, opened(test) as real:
        return _probe(made, real, recipe.size, recipe.extractor, options.get("extractor"), options.get("cache"))


def _on_features(
    folder: Path, real: ShardSet, size: int | None, extractor: str | None, cache: str | Path | None
) -> Json:
    made = features_file.FeatureSet.load(folder)
    recipe, _, classes = parse_description(made.release, folder)
    if size not in (None, recipe.size):
        raise UserError(f"{folder} holds the features of images at {recipe.size} px. Leave --size out.")
    assert recipe.extractor is not None
    indices = class_indices(classes, real)
    features, labels = load_features(real, recipe.size, recipe.extractor, extractor, cache)
    scores = linear_scores(made.features, made.labels, unit(features - made.centre), len(classes))
    return _result(scores, indices[labels], classes, recipe.size, recipe.extractor.name)


def _through_extractor(made: ShardSet, real: ShardSet, size: int, extractor: str, cache: str | Path | None) -> Json:
    weights = find_weights(extractor)
    return _probe(made, real, size, ExtractorSpec(weights.name, weights.sha256, max(size, PROBE_SIDE)), weights, cache)


def _probe(
    made: ShardSet,
    real: ShardSet,
    size: int,
    spec: ExtractorSpec,
    weights: Weights | str | None,
    cache: str | Path | None,
) -> Json:
    classes = made.manifest.classes
    indices = class_indices(classes, real)
    features, labels = load_features(real, size, spec, weights, cache)
    scores = linear_scores(*load_features(made, size, spec, weights, cache), features, len(classes))
    return _result(scores, indices[labels], classes, size, spec.name)


def _from_scratch(made: ShardSet, real: ShardSet, size: int, seed: int) -> Json:
    classes, size = made.manifest.classes, min(max(size, cnn.LEAST_SIDE), cnn.LARGEST_SIDE)
    indices = class_indices(classes, real)
    images, labels = load_pixels(real, size)
    scores = cnn.cnn_scores(*load_pixels(made, size), images, len(classes), seed, Ranks.alone())
    return _result(scores, indices[labels], classes, size, None)


def _fidelity_space(extractor: str | None) -> Weights | None:
    try:
        return find_weights(extractor or closeness.EXTRACTOR)
    except UserError:
        if extractor is not None:
            raise
        logger.warning("%s is not available, so fidelity is skipped. See --fidelity-extractor.", closeness.EXTRACTOR)
        return None


def _fidelity(made: ShardSet, real: ShardSet, size: int, count: int, weights: Weights) -> Json | None:
    synthetic, seen = (load_pixels(shards, min(size, closeness.SIDE))[0] for shards in (made, real))
    return closeness.fidelity(synthetic, seen, count, weights, Ranks.alone())


def _result(scores: Tensor, labels: Tensor, classes: Sequence[str], size: int, extractor: str | None) -> Json:
    return {
        **classification(scores, labels, classes),
        "classifier": "linear" if extractor else "cnn",
        "trained": "through a pretrained extractor" if extractor else "from scratch",
        "extractor": extractor,
        "size": size,
        "test_images": len(labels),
        "private": LABEL,
    }


def class_indices(classes: Sequence[str], real: ShardSet) -> Tensor:
    """Each of the test set's classes, as an index into `classes`."""
    if unknown := [name for name in real.manifest.classes if name not in classes]:
        raise UserError(
            f"The test set has the class {unknown[0]!r}, and the training set has not. "
            "Pack both with the same --task or --classes."
        )
    return torch.tensor([classes.index(name) for name in real.manifest.classes])


def _side(shards: ShardSet, location: Path) -> int:
    described = (
        read_json(location / FOLDERS, "synthetic folders") if (location / FOLDERS).exists() else shards.manifest.extra
    )
    if release := described.get("release"):
        return parse_description(release, location)[0].size
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    images = (decode_square(sample.data, cnn.LARGEST_SIDE) for sample in samples)
    return next((len(image) for image in images if image is not None), cnn.LARGEST_SIDE)
