"""Each class's recall at several ε, from trials of the classifier on a sample of the real images. It is private."""

import heapq
import math
import random
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.presets import resolve
from vpntk_dist.engine.reader import Reader, decode_images
from vpntk_dist.methods.classifier.model import Classifier
from vpntk_dist.methods.classifier.rounds import ROWS, classifier_rounds, design_of, has_classifier
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import COUNT, Preset, Recipe
from vpntk_dist.release.release import Release

EPSILONS = (0.1, 0.3, 1.0, 3.0, 10.0)
#: The least recall of each verdict.
VERDICTS = {"good": 0.8, "weak": 0.5, "poor": 0.0}
UNKNOWN = "too few images"
#: Noise no longer limits a class whose recall is this near to its best.
NEAR = 0.05
#: Images in the sample, and with an extractor on a CPU. Every class may give `FOLDS` × 2 in any case.
SAMPLE, SLOW_SAMPLE = 6000, 1500
#: A trial holds out one part in so many.
FOLDS = 3


@dataclass(frozen=True)
class Census:
    #: For each class: exactly how many units and images it has, and some of its images, chosen at random.
    units: list[float]
    images: list[int]
    sample: list[list[bytes]]


def take_census(reader: Reader, unit: str) -> Census:
    shards, classes = reader.shards, len(reader.shards.manifest.classes)
    slow = reader.feature_map.recipe.extractor is not None and reader.device.type == "cpu"
    most, chance = max(2 * FOLDS, (SLOW_SAMPLE if slow else SAMPLE) // classes), random.Random(0)
    units, images = [0.0] * classes, [0] * classes
    heaps: list[list[tuple[float, bytes]]] = [[] for _ in range(classes)]
    for block in range(len(shards.blocks)):
        for sample in shards.read(block):
            units[sample.label] += 1 / (sample.person_images or 1) if unit == "person" else 1
            images[sample.label] += 1
            heap = heaps[sample.label]
            (heapq.heappush if len(heap) < most else heapq.heappushpop)(heap, (chance.random(), sample.data))
    return Census(units, images, [[data for _, data in heap] for heap in heaps])


class Forecaster:
    def __init__(self, reader: Reader, census: Census) -> None:
        self.census, self.classes = census, reader.shards.manifest.classes
        self.recipe = _tried_recipe(reader.feature_map.recipe, len(self.classes))
        self.feature_map = FeatureMap(self.recipe, len(self.classes), reader.feature_map.compute)
        if self.recipe.extractor:
            self.feature_map.extractor = reader.feature_map.extractor
        self.signals, self.labels = self._read(reader.batch_size)
        #: Of all the classifier's rounds, once its signals are at hand.
        self.seconds_per_image = 0.0

    def by_class(self, guarantee: Guarantee) -> list[Json]:
        epsilons = sorted({*EPSILONS, guarantee.epsilon})
        levels = [replace(guarantee, epsilon=epsilon) for epsilon in epsilons]
        recalls = torch.stack([self._recall(level, trial) for trial, level in enumerate(levels)], 1).tolist()
        # Less noise does what more images would, so the same trials say how many are needed.
        growth = [guarantee.sigma / level.sigma for level in levels]
        return [
            {
                "verdict": verdict(recall[epsilons.index(guarantee.epsilon)]),
                "recall": _rounded(recall[epsilons.index(guarantee.epsilon)]),
                "images_needed": _needed(recall, [images * factor for factor in growth]),
                "by_epsilon": [
                    {"epsilon": epsilon, "verdict": verdict(value), "recall": _rounded(value)}
                    for epsilon, value in zip(epsilons, recall, strict=True)
                ],
            }
            for recall, images in zip(recalls, self.census.images, strict=True)
        ]

    @torch.no_grad()
    def _read(self, batch_size: int) -> tuple[Tensors, Tensor]:
        names, device = [part.signal for part in design_of(self.recipe).parts], self.feature_map.compute.device
        stored = [data for sample in self.census.sample for data in sample]
        labels = torch.tensor([label for label, sample in enumerate(self.census.sample) for _ in sample])
        batches, readable = [], []
        for start in range(0, len(stored), batch_size):
            images, flags = decode_images(stored[start : start + batch_size], self.recipe.size, device)
            batches.append(self.feature_map.signals(images, names))
            readable += flags
        kept = torch.tensor(readable).nonzero()[:, 0]
        return {name: torch.cat([batch[name] for batch in batches])[kept.to(device)] for name in names}, labels[kept]

    @torch.no_grad()
    def _recall(self, guarantee: Guarantee, seed: int) -> Tensor:
        """On held-out images, and NaN for a class that has too few. A small sample is tried on every fold."""
        classes, device = len(self.classes), self.feature_map.compute.device
        right, tried, units = torch.zeros(classes), torch.zeros(classes), torch.tensor(self.census.units)
        for fold in range(min(len(self.labels) - 1, FOLDS if classes <= 100 else 1)):
            is_held = torch.arange(len(self.labels)) % FOLDS == fold
            held, used = is_held.nonzero()[:, 0], (~is_held).nonzero()[:, 0]
            labels, start = self.labels[used], time.perf_counter()
            stands_for = (units / labels.bincount(minlength=classes))[labels]
            signals = {name: rows[used.to(device)] for name, rows in self.signals.items()}
            blank = Release(self.recipe, guarantee, self.classes, {})
            release = try_classifier(
                self.feature_map, blank, signals, labels.to(device), stands_for.to(device), seed * FOLDS + fold
            )
            self.seconds_per_image = (time.perf_counter() - start) / max(len(used), SLOW_SAMPLE)
            classifier = Classifier.from_release(release).to(device)
            votes = classifier.logits(*(rows[held.to(device)] for rows in self.signals.values())).argmax(1).cpu()
            right += self.labels[held][votes == self.labels[held]].bincount(minlength=classes)
            tried += self.labels[held].bincount(minlength=classes)
        return torch.where(self.labels.bincount(minlength=classes) >= FOLDS, right / tried, torch.nan)


def verdict(recall: float) -> str:
    return next((name for name, least in VERDICTS.items() if recall >= least), UNKNOWN)


def _tried_recipe(recipe: Recipe, classes: int) -> Recipe:
    """Where the preset has no classifier, one on wavelets with the whole budget stands in."""
    if has_classifier(recipe):
        return classifier_only(recipe)
    stand_in = Preset(lambda setup: classifier_rounds(setup, 1), prompt="", most_classes=classes)
    return resolve(recipe.preset, stand_in, recipe.size, None, 0, classes=classes, channels=recipe.channels)[0]


def _needed(recalls: list[float], images: list[float]) -> int | None:
    """The least count, to two digits, from which recall stays near that with the least noise. None if that is poor."""
    goal = recalls[-1] - NEAR
    if not recalls[-1] >= VERDICTS["weak"]:
        return None
    short = [level for level, recall in enumerate(recalls) if recall < goal]
    count = images[0]
    if short:
        last = short[-1]
        way = (goal - recalls[last]) / (recalls[last + 1] - recalls[last])
        count = images[last] * (images[last + 1] / images[last]) ** way
    return math.ceil(float(f"{count:.2g}"))


def _rounded(recall: float) -> float | None:
    return None if math.isnan(recall) else round(recall, 2)


# The classifier's rounds on rows in memory, with seeded noise. A trial is for forecasts: it gives no privacy.
def classifier_only(recipe: Recipe) -> Recipe:
    """The recipe without the views that its classifier does not read. The others keep their shares."""
    read = {COUNT, *(view for part in design_of(recipe).parts for view in (*part.means, part.outer))}
    return replace(recipe, views=tuple(view for view in recipe.views if view.name in read or view.signal == ROWS))


@torch.no_grad()
def try_classifier(
    feature_map: FeatureMap, blank: Release, signals: Tensors, labels: Tensor, units: Tensor, seed: int = 0
) -> Release:
    """What `blank` might hold, if each of these rows stood for so many `units`."""
    recipe, release = feature_map.recipe, replace(blank, sums={}, memo={})
    known, noise, most = dict(signals), torch.Generator().manual_seed(seed), float(units.max())
    for round in recipe.rounds:
        specs = recipe.views_of(round)
        feature_map.adapt(release, round)
        known |= feature_map.derive(known, signal_names(specs))
        for name, sums in feature_map.sums(specs, known, labels, units / most).items():
            exact = sums.cpu().double() * most * recipe.view(name).scale
            release.sums[name] = exact + release.noise_std * torch.randn(exact.shape, generator=noise)
    return release
