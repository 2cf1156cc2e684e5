"""What each class would be worth at several ε, from a sample of the real images. It is private.

With labels, that is the recall in trials of the classifier. Without them there is nothing to be right about, and it
is the variety: the share of the images' variance that a noisy covariance keeps. Noise alone gives eigenvalues up to
2·reach, and of a direction with the variance v > reach, the share 1 − reach² / v² is found again (Benaych-Georges
and Nadakuditi).
"""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import ROWS, classifier_rounds, design_of, has_classifier
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.releasing.presets import resolve
from vpntk_dist.engine.releasing.reader import Reader, decode_images
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import COUNT, Preset, Recipe
from vpntk_dist.release.release import Release
from vpntk_shards import class_columns

EPSILONS = (0.1, 0.3, 1.0, 3.0, 10.0)
#: The least recall, or variety, of each verdict.
VERDICTS = {"good": 0.8, "weak": 0.5, "poor": 0.0}
UNKNOWN = "too few images"
#: Noise no longer limits a class whose recall is this near to its best.
NEAR = 0.05
#: Images in the sample, and with an extractor on a CPU. Every class may give `FOLDS` × 2 in any case.
SAMPLE = 6000
SLOW_SAMPLE = 1500
#: A trial holds out one part in so many.
FOLDS = 3
#: With more classes, only one fold is tried.
MANY_CLASSES = 100
#: Variety is that of the pixels at this side, from a covariance that gets this share of the budget.
VARIETY_SIDE = 8
VARIETY_SHARE = 0.1


@dataclass(frozen=True)
class Census:
    #: For each class: exactly how many units and images it has, and some of its images, chosen at random.
    units: list[float]
    images: list[int]
    sample: list[list[bytes]]
    #: How those are made square.
    fit: str


def take_census(reader: Reader, unit: str) -> Census:
    shards = reader.shards
    classes = len(shards.manifest.classes)
    slow = reader.feature_map.recipe.extractor is not None and reader.device.type == "cpu"
    most = max(2 * FOLDS, (SLOW_SAMPLE if slow else SAMPLE) // classes)
    chance = random.Random(0)
    units = [0.0] * classes
    images = [0] * classes
    heaps: list[list[tuple[float, bytes]]] = [[] for _ in range(classes)]
    for block in range(len(shards.blocks)):
        for sample in shards.read(block):
            units[sample.label] += 1 / (sample.person_images or 1) if unit == "person" else 1
            images[sample.label] += 1
            heap = heaps[sample.label]
            (heapq.heappush if len(heap) < most else heapq.heappushpop)(heap, (chance.random(), sample.data))
    return Census(units, images, [[data for _, data in heap] for heap in heaps], shards.manifest.fit)


class Forecaster:
    def __init__(self, reader: Reader, census: Census) -> None:
        self.census = census
        self.classes = reader.shards.manifest.classes
        self.recipe = _tried_recipe(reader.feature_map.recipe, len(self.classes))
        self.feature_map = reader.feature_map.sibling(self.recipe)
        self.signals, self.labels = self._read(reader.batch_size)

    def by_class(self, guarantee: Guarantee) -> list[Json]:
        return _outlooks("recall", self._recall, self.census, guarantee)

    @torch.no_grad()
    def _read(self, batch_size: int) -> tuple[Tensors, Tensor]:
        names = [part.signal for part in design_of(self.recipe).parts]
        device = self.feature_map.compute.device
        stored = [data for sample in self.census.sample for data in sample]
        labels = torch.tensor([label for label, sample in enumerate(self.census.sample) for _ in sample])
        batches = []
        readable = []
        for start in range(0, len(stored), batch_size):
            files = stored[start : start + batch_size]
            images, flags = decode_images(files, self.recipe.size, device, self.census.fit, self.recipe.enlarging)
            batches.append(self.feature_map.signals(images, names))
            readable += flags
        kept = torch.tensor(readable).nonzero()[:, 0]
        return {name: torch.cat([batch[name] for batch in batches])[kept.to(device)] for name in names}, labels[kept]

    @torch.no_grad()
    def _recall(self, guarantee: Guarantee, seed: int) -> Tensor:
        """On held-out images, and NaN for a class that has too few. A small sample is tried on every fold."""
        classes = len(self.classes)
        device = self.feature_map.compute.device
        units = torch.tensor(self.census.units)
        right = torch.zeros(classes)
        tried = torch.zeros(classes)
        for fold in range(min(len(self.labels) - 1, FOLDS if classes <= MANY_CLASSES else 1)):
            is_held = torch.arange(len(self.labels)) % FOLDS == fold
            held = is_held.nonzero()[:, 0]
            used = (~is_held).nonzero()[:, 0]
            labels = self.labels[used]
            stands_for = (units / labels.bincount(minlength=classes))[labels]
            signals = {name: rows[used.to(device)] for name, rows in self.signals.items()}
            blank = Release(self.recipe, guarantee, self.classes, {})
            release = try_classifier(
                self.feature_map, blank, signals, labels.to(device), stands_for.to(device), seed * FOLDS + fold
            )
            classifier = Classifier.from_release(release).to(device)
            votes = classifier.logits(*(rows[held.to(device)] for rows in self.signals.values())).argmax(1).cpu()
            right += self.labels[held][votes == self.labels[held]].bincount(minlength=classes)
            tried += self.labels[held].bincount(minlength=classes)
        return torch.where(self.labels.bincount(minlength=classes) >= FOLDS, right / tried, torch.nan)


def has_labels(classes: Sequence[str]) -> bool:
    """Whether there is anything to tell apart. Conditions alone, such as a site, need not show in the images."""
    columns = class_columns(classes)
    return len(set(columns.get("label", ()) if columns else classes)) > 1


def variety_by_class(census: Census, guarantee: Guarantee, channels: int) -> list[Json]:
    spectra = [_spectrum(sample, channels, census.fit) for sample in census.sample]

    def kept(level: Guarantee, _: int) -> Tensor:
        shares = []
        for variances, units in zip(spectra, census.units, strict=True):
            noise = level.noise_std / (max(units, 1) * math.sqrt(VARIETY_SHARE))
            reach = noise * math.sqrt(len(variances) / 2)
            shares.append((variances * (1 - (reach / variances) ** 2).clamp_min(0)).sum())
        return torch.stack(shares)

    return _outlooks("variety", kept, census, guarantee)


def _spectrum(sample: Sequence[bytes], channels: int, fit: str) -> Tensor:
    """Each principal direction's share of the variance. NaN if there are too few images, or all are alike."""
    images, readable = decode_images(sample, VARIETY_SIDE, torch.device("cpu"), fit)
    rows = (images.mean(1) if channels == 1 else images)[torch.tensor(readable, dtype=torch.bool)].flatten(1).double()
    if len(rows) < FOLDS:
        return torch.full((rows.shape[1],), torch.nan, dtype=torch.float64)
    variances = torch.linalg.eigvalsh(rows.T.cov()).clamp_min(0)
    return variances / variances.sum()


def _outlooks(
    name: str, measure: Callable[[Guarantee, int], Tensor], census: Census, guarantee: Guarantee
) -> list[Json]:
    """`measure` gives each class's figure under a guarantee, from a trial's number."""
    epsilons = sorted({*EPSILONS, guarantee.epsilon})
    asked = epsilons.index(guarantee.epsilon)
    levels = [replace(guarantee, epsilon=epsilon) for epsilon in epsilons]
    by_class = torch.stack([measure(level, trial) for trial, level in enumerate(levels)], 1).tolist()
    # Less noise does what more images would, so the same trials say how many are needed.
    growth = [guarantee.sigma / level.sigma for level in levels]
    return [
        {
            "verdict": verdict(values[asked]),
            name: _rounded(values[asked]),
            "images_needed": _needed(values, [images * factor for factor in growth]),
            "by_epsilon": [
                {"epsilon": epsilon, "verdict": verdict(value), name: _rounded(value)}
                for epsilon, value in zip(epsilons, values, strict=True)
            ],
        }
        for values, images in zip(by_class, census.images, strict=True)
    ]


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
    read |= {view.centre for view in recipe.views if view.name in read}
    return replace(recipe, views=tuple(view for view in recipe.views if view.name in read or view.signal == ROWS))


@torch.no_grad()
def try_classifier(
    feature_map: FeatureMap, blank: Release, signals: Tensors, labels: Tensor, units: Tensor, seed: int = 0
) -> Release:
    """What `blank` might hold, if each of these rows stood for so many `units`."""
    recipe = feature_map.recipe
    release = replace(blank, sums={}, memo={})
    known = dict(signals)
    noise = torch.Generator().manual_seed(seed)
    most = float(units.max())
    for round in recipe.rounds:
        specs = recipe.views_of(round)
        feature_map.adapt(release, round)
        known |= feature_map.derive(known, signal_names(specs))
        for name, sums in feature_map.sums(specs, known, labels, units / most).items():
            exact = sums.cpu().double() * most * recipe.view(name).scale
            release.sums[name] = exact + release.noise_std * torch.randn(exact.shape, generator=noise)
    return release
