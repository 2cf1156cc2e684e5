"""How close synthetic images lie to real ones in DINOv2's space."""

import torch
from torch import Tensor

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.extractors import POOLED, load_extractor
from vpntk_dist.engine.weights import Weights
from vpntk_dist.evaluation.image_sets import drawn_places, pixel_rows
from vpntk_shards import ShardSet

EXTRACTOR = "facebook/dinov2-small"
SIDE = 112
NEIGHBOURS = 3
_BATCH = 32
#: Rows whose distances to all others are held at once.
_CHUNK = 1024


def of_sets(made: ShardSet, real: ShardSet, size: int, count: int, weights: Weights) -> Json | None:
    """`fidelity` of two sets at the side `size`. Only the images that are compared are decoded."""
    count = min(count, made.manifest.count, real.manifest.count)

    def pixels(shards: ShardSet) -> Tensor:
        return pixel_rows(shards, min(size, SIDE), drawn_places(shards.manifest.count, count, "fidelity")).values

    return fidelity(pixels(made), pixels(real), count, weights, Ranks.alone())


def fidelity(synthetic: Tensor, real: Tensor, count: int, weights: Weights, ranks: Ranks) -> Json | None:
    """Compare equally many uint8 images of each set, at most `count`. Figures depend on that number."""
    if (count := min(count, len(synthetic), len(real))) <= NEIGHBOURS:
        return None
    extractor = load_extractor(weights, SIDE, ranks.device, torch.float32)

    def features(images: Tensor) -> Tensor:
        rows = drawn_places(len(images), count, "fidelity")
        batches = (images[part].to(ranks.device).permute(0, 3, 1, 2) / 255 for part in rows.split(_BATCH))
        return torch.cat([extractor(batch, [POOLED])[POOLED].cpu() for batch in batches])

    made = features(synthetic)
    seen = features(real)
    return {
        "extractor": weights.name,
        "images": count,
        "frechet_distance": frechet_distance(made, seen),
        "precision": covered(made, seen),
        "recall": covered(seen, made),
    }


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
