"""How well predictions match labels, and how well one cloud of features matches another."""

from collections.abc import Sequence
from statistics import fmean

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from vpntk_dist.common.storage import Json

NEIGHBOURS = 3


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


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between the Gaussians fitted to two sets of rows."""
    x, y = ((rows - rows.mean(0)).double() / (len(rows) - 1) ** 0.5 for rows in (a, b))
    # With covariances RᵀR and SᵀS, the trace of the root of their product is the nuclear norm of R·Sᵀ.
    overlap = torch.linalg.svdvals(torch.linalg.qr(x).R @ torch.linalg.qr(y).R.T).sum()
    return max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum() - 2 * overlap))


def covered(rows: Tensor, by: Tensor) -> float:
    """The share of `rows` that lie nearer to some row of `by` than that row's third nearest neighbour does."""
    radii = torch.cat([torch.cdist(part, by).kthvalue(NEIGHBOURS + 1, 1).values for part in by.split(1024)])
    return torch.cat([(torch.cdist(part, by) <= radii).any(1) for part in rows.split(1024)]).double().mean().item()
