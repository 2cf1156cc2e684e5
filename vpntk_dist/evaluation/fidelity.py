"""How close synthetic images lie to real ones in DINOv2's space."""

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.extractors import POOLED, load_extractor
from vpntk_dist.engine.weights import Weights
from vpntk_dist.evaluation.image_sets import pixel_rows
from vpntk_dist.evaluation.metrics import NEIGHBOURS, covered, frechet_distance
from vpntk_shards import ShardSet

EXTRACTOR, SIDE = "facebook/dinov2-small", 112


def of_sets(made: ShardSet, real: ShardSet, size: int, count: int, weights: Weights) -> Json | None:
    """`fidelity` of two sets at the side `size`. Only the images that are compared are held."""
    count = min(count, made.manifest.count, real.manifest.count)
    synthetic, seen = (
        pixel_rows(shards, min(size, SIDE), _chosen(shards.manifest.count, count)).values for shards in (made, real)
    )
    return fidelity(synthetic, seen, count, weights, Ranks.alone())


def fidelity(synthetic: Tensor, real: Tensor, count: int, weights: Weights, ranks: Ranks) -> Json | None:
    """Compare equally many uint8 images of each set, at most `count`. Figures depend on that number."""
    if (count := min(count, len(synthetic), len(real))) <= NEIGHBOURS:
        return None
    extractor = load_extractor(weights, SIDE, ranks.device, torch.float32)

    def features(images: Tensor) -> Tensor:
        rows = _chosen(len(images), count)
        batches = (images[part].to(ranks.device).permute(0, 3, 1, 2) / 255 for part in rows.split(32))
        return torch.cat([extractor(batch, [POOLED])[POOLED].cpu() for batch in batches])

    made, seen = features(synthetic), features(real)
    scores = {
        "frechet_distance": frechet_distance(made, seen),
        "precision": covered(made, seen),
        "recall": covered(seen, made),
    }
    return {"extractor": weights.name, "images": count, **scores}


def _chosen(among: int, count: int) -> Tensor:
    return torch.randperm(among, generator=torch.Generator().manual_seed(seeds.derive("fidelity")))[:count]
