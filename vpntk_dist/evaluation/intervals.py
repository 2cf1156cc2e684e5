"""95% intervals for the scores of one classifier. They cover the draw of the test images, and not that of training."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import torch
from torch import Tensor

from vpntk_dist.common.storage import Json

_Z = NormalDist().inv_cdf(0.975)


def intervals(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> Json:
    """`[low, high]` under the keys of `metrics.classification`, or None where that has no score."""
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


def wilson(share: float, count: float) -> list[float]:
    """Wilson's interval, which keeps a width at shares of 0 and 1."""
    centre, reach = share * count + _Z**2 / 2, _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4)
    return [
        max(0.0, min(share, (centre - reach) / (count + _Z**2))),
        min(1.0, max(share, (centre + reach) / (count + _Z**2))),
    ]


def _area(scores: Tensor, labels: Tensor) -> list[float]:
    """Wilson's interval for as many trials as have DeLong's variance of the mean area."""
    present, counts = labels.unique(return_counts=True)
    influence, areas = torch.zeros(len(labels), dtype=torch.float64), []
    for label in present.tolist():
        own, column = labels == label, scores[:, label]
        wins, losses = _share_below(column[own], column[~own]), 1 - _share_below(column[~own], column[own])
        areas.append(wins.mean().item())
        influence[own] += (wins - areas[-1]) / len(wins)
        influence[~own] += (losses - areas[-1]) / len(losses)
    area, variance = fmean(areas), influence.square().sum().item() / len(areas) ** 2
    # Scores that part the classes wholly, or are all equal, show no variance. The rarest class then sets the width.
    return wilson(area, area * (1 - area) / variance if variance > 0 else counts.min().item())


def _share_below(values: Tensor, others: Tensor) -> Tensor:
    """For each value, the share of `others` that are smaller. A tie counts half."""
    ordered = others.sort().values
    return (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)).double() / (
        2 * len(others)
    )
