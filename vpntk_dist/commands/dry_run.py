"""`embed --dry-run`: what a release would cost and be worth. It reads real images, so its output is private."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from tabulate import tabulate

from vpntk_dist.classifier.forecast import Forecaster, has_labels, take_census, variety_by_class
from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.feature_map import signal_names
from vpntk_dist.engine.releasing.reader import Reader, decode_images
from vpntk_dist.engine.releasing.rounds import rehearse
from vpntk_dist.privacy.accountant import Spend, epsilon_left
from vpntk_dist.privacy.calibration import Guarantee, sigma_for
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release.recipe import Recipe

#: From this many seconds on, the estimate says how the extractor's pass can be shortened, and to which side.
LONG_PASS = 120
QUICK_SIDE = 98
#: The summary lists at most this many classes, the worst first.
SHOWN_CLASSES = 10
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
    if has_labels(shards.manifest.classes):
        outlooks = Forecaster(reader, census).by_class(guarantee)
        meaning = _OWN if has_classifier(recipe) else _STAND_IN
    else:
        outlooks = variety_by_class(census, guarantee, recipe.channels)
        meaning = _UNLABELLED
    views = reader.feature_map.views.values()
    share = sum(view.spec.share for view in views if view.spec.by_class)
    setup, pace = embed_seconds(reader, guarantee)
    seconds = setup + pace * shards.manifest.count / ranks
    found: Json = {
        "private": LABEL,
        **asdict(guarantee),
        "noise_std": guarantee.noise_std,
        "classes": {
            name: {"units": count, "signal_to_noise": count * math.sqrt(share) / guarantee.noise_std, **outlook}
            for name, count, outlook in zip(shards.manifest.classes, census.units, outlooks, strict=True)
        },
        "verdicts": meaning,
        "views": {view.spec.name: {"share": view.spec.share, "dim": view.dim} for view in views},
        "estimated_seconds": seconds,
        "ledger": str(ledger.path),
        **ledger.preview(guarantee, budget),
    }
    persons = f" of {shards.manifest.persons:,} persons" if shards.manifest.persons else ""
    found["summary"] = [
        LABEL,
        f"--preset {recipe.preset} reads {shards.manifest.count:,} images{persons}, at {recipe.size} px.",
        f"It protects each {guarantee.unit} at ε = {guarantee.epsilon:g} and δ = {guarantee.delta:g}.",
        *_table(found["classes"], guarantee.unit),
        meaning,
        _budget_line(found),
        f"The release takes about {duration(seconds)}.{quicker_pass(recipe, seconds)}",
    ]
    return found


def _table(classes: Json, unit: str) -> list[str]:
    measure = "recall" if has_labels(list(classes)) else "variety"
    worst = sorted(classes.items(), key=lambda item: item[1][measure] or 0)[:SHOWN_CLASSES]
    rows = [
        {
            "class": name if name.isprintable() else ascii(name),
            f"{unit}s": round(one["units"]),
            "verdict": one["verdict"],
            measure: one[measure],
            **{f"ε={level['epsilon']:g}": level[measure] for level in one["by_epsilon"]},
            "images needed": one["images_needed"],
        }
        for name, one in worst
    ]
    table = tabulate(rows, "keys", floatfmt=".2f", missingval="–", disable_numparse=[0]).splitlines()
    return table + [f"{len(classes) - len(rows):,} more classes do no worse. See --json."] * (len(classes) > len(rows))


def _budget_line(found: Json) -> str:
    totals = f"ε = {found['epsilon_spent']:.3g} is spent, and this makes it {found['epsilon_after']:.3g}"
    if not found["within_budget"]:
        return f"It would be REFUSED: {totals}, and the budget is {found['budget']:g}. See vpntk budget --help."
    delta = found["ledger_delta"]
    left = epsilon_left([Spend(sigma_for(found["epsilon_after"], delta))], found["budget"], delta, found["adjacency"])
    return f"Of a budget of {found['budget']:g}, {totals}. That leaves ε = {left:.2f} for another release."


@torch.no_grad()
def embed_seconds(reader: Reader, guarantee: Guarantee) -> tuple[float, float]:
    """What all rounds take whatever the count, and what they take for each image. The second of two batches counts."""
    feature_map = reader.feature_map
    recipe = feature_map.recipe
    shards = reader.shards
    largest = max(range(len(shards.blocks)), key=lambda block: shards.blocks[block].count)
    stored = [sample.data for sample in shards.read(largest)[: reader.batch_size]]
    labels = torch.zeros(len(stored), dtype=torch.long, device=reader.device)
    setup = timed(rehearse, feature_map, guarantee, shards.manifest.classes)

    def batch() -> None:
        images, _ = decode_images(stored, recipe.size, reader.device, shards.manifest.fit, recipe.enlarging)
        signals = feature_map.signals(images, signal_names(recipe.views))
        feature_map.sums(recipe.views, signals, labels, torch.ones(len(stored), device=reader.device))

    batch()
    return setup, timed(batch) / len(stored)


def timed(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **keywords)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def quicker_pass(recipe: Recipe, seconds: float) -> str:
    """A sentence to append to an estimate, or nothing."""
    is_long = seconds > LONG_PASS and any(spec.side > QUICK_SIDE for spec in recipe.extractors)
    return f" --extractor-size {QUICK_SIDE} shortens the extractor's pass, for a weaker classifier." * is_long


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"
