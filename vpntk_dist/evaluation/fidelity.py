"""How close synthetic images lie to real ones, among a pretrained model's features."""

import torch
from torch import Tensor

from vpntk_dist.common.storage import Json
from vpntk_dist.evaluation.image_sets import drawn_places
from vpntk_dist.evaluation.pretrained import Pretrained
from vpntk_shards import ShardSet

NEIGHBOURS = 3
#: Rows whose distances to all others are held at once.
_CHUNK = 1024


def fidelity(made: ShardSet, real: ShardSet, count: int, model: Pretrained) -> Json | None:
    """Compare equally many images of each set, at most `count`, on which the figures depend. All ranks call this."""
    count = min(count, made.manifest.count, real.manifest.count)
    ours = model.features(made, drawn_places(made.manifest.count, count, "fidelity")).values
    theirs = model.features(real, drawn_places(real.manifest.count, count, "fidelity")).values

    def measures() -> Json | None:
        if (compared := min(len(ours), len(theirs))) <= NEIGHBOURS:
            return None
        return {
            "extractor": model.weights.name,
            "images": compared,
            "frechet_distance": frechet_distance(ours, theirs),
            "precision": covered(ours, theirs),
            "recall": covered(theirs, ours),
        }

    return model.ranks.main(measures)


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between the Gaussians fitted to two sets of rows."""
    x, y = ((rows - rows.mean(0)).double() / (len(rows) - 1) ** 0.5 for rows in (a, b))
    # With covariances RᵀR and SᵀS, the trace of the root of their product is the nuclear norm of R·Sᵀ.
    overlap = torch.linalg.svdvals(torch.linalg.qr(x).R @ torch.linalg.qr(y).R.T).sum()
    return max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum() - 2 * overlap))


def covered(rows: Tensor, by: Tensor) -> float:
    """The share of `rows` that lie nearer to some row of `by` than that row's third nearest neighbour does."""
    radii = torch.cat([torch.cdist(part, by).kthvalue(NEIGHBOURS + 1, 1).values for part in by.split(_CHUNK)])
    return torch.cat([(torch.cdist(part, by) <= radii).any(1) for part in rows.split(_CHUNK)]).double().mean().item()
