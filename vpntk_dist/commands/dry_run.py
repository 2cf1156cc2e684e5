"""`embed --dry-run`: what a release would cost and be worth. It reads real images, so its output is private."""

import math
import time
from dataclasses import asdict

import torch

from vpntk_dist.common.storage import Json
from vpntk_dist.engine.feature_map import signal_names
from vpntk_dist.engine.private_pass import unit_weights
from vpntk_dist.engine.reader import Reader
from vpntk_dist.methods.classifier.forecast import Forecaster, take_census
from vpntk_dist.methods.classifier.rounds import has_classifier
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger

LABEL = "PRIVATE: this forecast uses exact counts and is outside the guarantee. Nothing was spent or released."
_OWN = (
    "Recall is that of the release's classifier, from trials on a sample. One trained on synthetic data does less well."
)
_STAND_IN = "This preset has no classifier. Recall is that of one on wavelets with the whole budget, as a rough guide."


def forecast(reader: Reader, guarantee: Guarantee, ledger: Ledger, budget: float | None, ranks: int) -> Json:
    """A class's signal-to-noise ratio is the most that its sums can be along one direction, over the noise there."""
    shards = reader.shards
    census = take_census(reader, guarantee.unit)
    forecaster = Forecaster(reader, census)
    is_own = has_classifier(reader.feature_map.recipe)
    outlooks = forecaster.by_class(guarantee)
    pace = _seconds_per_image(reader, guarantee.unit) + is_own * forecaster.seconds_per_image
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
        "verdicts": _OWN if is_own else _STAND_IN,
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
