"""`embed --dry-run`: what a release would cost and be worth. It reads real images, so its output is private."""

import math
import time
from dataclasses import asdict

import torch

from vpntk_dist.classifier.forecast import Forecaster, has_labels, take_census, variety_by_class
from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.feature_map import signal_names
from vpntk_dist.engine.releasing.private_pass import unit_weights
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger

LABEL = "PRIVATE: this forecast uses exact counts and is outside the guarantee. Nothing was spent or released."
_OWN = (
    "Recall is that of the release's classifier, from trials on a sample. One trained on synthetic data does less well."
)
_STAND_IN = "This preset has no classifier. Recall is that of one on wavelets with the whole budget, as a rough guide."
_UNLABELLED = (
    "There are no labels to tell apart. Variety is the share of the coarse differences between images that would "
    "stand above the noise, as a rough guide. Near 0, a release shows their average at best."
)


def forecast(reader: Reader, guarantee: Guarantee, ledger: Ledger, budget: float | None, ranks: int) -> Json:
    """A class's signal-to-noise ratio is the most that its sums can be along one direction, over the noise there."""
    shards = reader.shards
    recipe = reader.feature_map.recipe
    census = take_census(reader, guarantee.unit)
    pace = _seconds_per_image(reader, guarantee.unit)
    if has_labels(shards.manifest.classes):
        forecaster = Forecaster(reader, census)
        outlooks = forecaster.by_class(guarantee)
        meaning = _OWN if has_classifier(recipe) else _STAND_IN
        pace += forecaster.seconds_per_image if has_classifier(recipe) else 0
    else:
        outlooks = variety_by_class(census, guarantee, recipe.channels)
        meaning = _UNLABELLED
    views = reader.feature_map.views.values()
    share = sum(view.spec.share for view in views if view.spec.by_class)
    return {
        "private": LABEL,
        **asdict(guarantee),
        "noise_std": guarantee.noise_std,
        "classes": {
            name: {"units": count, "signal_to_noise": count * math.sqrt(share) / guarantee.noise_std, **outlook}
            for name, count, outlook in zip(shards.manifest.classes, census.units, outlooks, strict=True)
        },
        "verdicts": meaning,
        "views": {view.spec.name: {"share": view.spec.share, "dim": view.dim} for view in views},
        "estimated_seconds": pace * shards.manifest.count / ranks,
        "ledger": str(ledger.path),
        **ledger.preview(guarantee, budget),
    }


def _seconds_per_image(reader: Reader, unit: str) -> float:
    """The pace of the first round on the largest block. The block is read twice, and the second time counts."""
    specs = reader.feature_map.recipe.views_of(0)
    blocks = reader.shards.blocks
    largest = max(range(len(blocks)), key=lambda block: blocks[block].count)
    start = 0.0
    for _, batches in reader.read([largest, largest], signal_names(specs)):
        for batch in batches:
            reader.feature_map.sums(specs, batch.signals, batch.labels, unit_weights(batch, unit))
        if reader.device.type == "cuda":
            torch.cuda.synchronize()
        start = start or time.perf_counter()
    return (time.perf_counter() - start) / max(1, blocks[largest].count)
