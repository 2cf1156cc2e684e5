"""How well predictions match labels, with intervals."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from vpntk_dist.common.storage import Json

#: Deviations on either side of a 95% interval.
Z_95 = NormalDist().inv_cdf(0.975)
_SHARE_STEPS = 1000


def score(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> Json:
    """Every measure of class probabilities [n, classes], each with its interval.

    `confusion` has a row [true class, label given, images] for each pair that occurs.
    """
    pairs = Counter(zip(labels.tolist(), scores.argmax(1).tolist(), strict=True))
    confusion = [[classes[truth], classes[given], count] for (truth, given), count in sorted(pairs.items())]
    more = {"intervals": intervals(scores, labels, classes), "test_images": len(labels), "confusion": confusion}
    return classification(scores, labels, classes) | more


def of_labels(confusion: Sequence[Sequence[Any]], labels: Mapping[str, str]) -> Json:
    """`score`, where each class counts as its label. `confusion` holds no probabilities, so there is no AUROC."""
    names = list(dict.fromkeys(labels.values()))
    pairs = torch.tensor([[names.index(labels[truth]), names.index(labels[given])] for truth, given, _ in confusion])
    truths, given = pairs.repeat_interleave(torch.tensor([count for _, _, count in confusion]), 0).T
    return score(torch.eye(len(names))[given], truths, names) | {"auroc": None}


def classification(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> Json:
    """A class without test images has no recall, and is left out of the means. AUROC is one class against the rest."""
    right = (scores.argmax(1) == labels).double()
    present = labels.unique().tolist()
    recall = {classes[label]: right[labels == label].mean().item() for label in present}
    areas = [roc_auc_score(labels == label, scores[:, label]) for label in present] if len(present) > 1 else []
    return {
        "accuracy": right.mean().item(),
        "balanced_accuracy": fmean(recall.values()),
        "recall": {name: recall.get(name) for name in classes},
        "auroc": fmean(areas) if areas else None,
        "majority_floor": labels.bincount().max().item() / len(labels),
    }


def intervals(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> Json:
    """`[low, high]` at 95% under the keys of `classification`, or None where that has no score.

    They cover the draw of the test images, and not that of training.
    """
    right = (scores.argmax(1) == labels).double()
    members = {classes[label]: right[labels == label] for label in labels.unique().tolist()}
    recall = {name: own.mean().item() for name, own in members.items()}
    bounds = {name: wilson(recall[name], len(own)) for name, own in members.items()}
    # The classes are independent, so the distances to their bounds add in squares (Zou and Donner's MOVER).
    below, above = (math.hypot(*(bounds[name][end] - recall[name] for name in recall)) / len(recall) for end in (0, 1))
    return {
        "accuracy": wilson(right.mean().item(), len(right)),
        "balanced_accuracy": [max(0.0, fmean(recall.values()) - below), min(1.0, fmean(recall.values()) + above)],
        "auroc": _area(scores, labels) if len(members) > 1 else None,
        "recall": {name: bounds.get(name) for name in classes},
    }


def of_noisy_counts(table: Tensor, noise_std: float, classes: Sequence[str]) -> Json:
    """Accuracy and recalls from counts [true class, label given] with that noise on each.

    Their intervals cover both the noise and the draw of the images.
    """
    size = len(classes)
    right = table.diagonal()
    wrong = table.sum(1) - right
    variance = noise_std**2
    accuracy, *bounds = _noisy_share(right.sum(), wrong.sum(), size * variance, size * (size - 1) * variance)
    recalls = {
        name: _noisy_share(right[label], wrong[label], variance, (size - 1) * variance)
        for label, name in enumerate(classes)
    }
    return {
        "accuracy": accuracy,
        "recall": {name: recall for name, (recall, *_) in recalls.items()},
        "intervals": {"accuracy": bounds, "recall": {name: own for name, (_, *own) in recalls.items()}},
    }


def _noisy_share(right: Tensor, wrong: Tensor, right_variance: float, wrong_variance: float) -> list[float]:
    """The likeliest share r, and Fieller's interval: where (1 − r)·right − r·wrong is within reach of zero.

    Without noise it is Wilson's.
    """
    r = torch.linspace(0, 1, _SHARE_STEPS + 1, dtype=torch.float64)
    variance = (right + wrong).clamp_min(1) * r * (1 - r) + (1 - r) ** 2 * right_variance + r**2 * wrong_variance
    misfit = ((1 - r) * right - r * wrong).square() / variance.clamp_min(1e-30)
    plausible = r[misfit <= misfit.min() + Z_95**2]
    return [round(float(share), 3) for share in (r[misfit.argmin()], plausible.min(), plausible.max())]


def wilson(share: float, count: float) -> list[float]:
    """Wilson's interval, which keeps a width at shares of 0 and 1."""
    centre = share * count + Z_95**2 / 2
    reach = Z_95 * math.sqrt(count * share * (1 - share) + Z_95**2 / 4)
    return [
        max(0.0, min(share, (centre - reach) / (count + Z_95**2))),
        min(1.0, max(share, (centre + reach) / (count + Z_95**2))),
    ]


def _area(scores: Tensor, labels: Tensor) -> list[float]:
    """Wilson's interval for as many trials as have DeLong's variance of the mean area."""
    present, counts = labels.unique(return_counts=True)
    influence = torch.zeros(len(labels), dtype=torch.float64)
    areas = []
    for label in present.tolist():
        own = labels == label
        column = scores[:, label]
        wins = _share_below(column[own], column[~own])
        losses = 1 - _share_below(column[~own], column[own])
        areas.append(wins.mean().item())
        influence[own] += (wins - areas[-1]) / len(wins)
        influence[~own] += (losses - areas[-1]) / len(losses)
    area = fmean(areas)
    variance = influence.square().sum().item() / len(areas) ** 2
    # Scores that part the classes wholly, or are all equal, show no variance. The rarest class then sets the width.
    return wilson(area, area * (1 - area) / variance if variance > 0 else counts.min().item())


def _share_below(values: Tensor, others: Tensor) -> Tensor:
    """For each value, the share of `others` that are smaller. A tie counts half."""
    ordered = others.sort().values
    smaller = torch.searchsorted(ordered, values)
    not_larger = torch.searchsorted(ordered, values, right=True)
    return (smaller + not_larger).double() / (2 * len(others))
