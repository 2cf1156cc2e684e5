"""Shards to the rows that a rival reads, and what it draws back to pixels."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.baselines import Rival
from vpntk_dist.baselines._mechanism import Mechanism, PrivateRows
from vpntk_dist.common.errors import UserError
from vpntk_dist.evaluation.image_sets import pixel_rows
from vpntk_dist.synthesis.sample import spread_labels
from vpntk_shards import ShardSet, shard_hashes

LUMINANCE = (0.299, 0.587, 0.114)
CHUNK = 1024


def units_of(shards: ShardSet, unit: str) -> np.ndarray:
    """For each stored image, a number that it shares with the rest of its unit."""
    if unit == "image":
        return np.arange(shards.manifest.count)
    if (persons := shard_hashes(shards).persons) is None:
        raise UserError(
            f"Rival methods sample whole persons, and {shards.location} does not record which images share one. "
            "Pack the images again with --persons."
        )
    return persons


def read_pixels(shards: ShardSet, side: int, unit: str) -> PrivateRows:
    """An unreadable image is left out. A grey set has one channel."""
    units, (pixels, labels, places) = units_of(shards, unit), pixel_rows(shards, side)
    if shards.manifest.grey:
        weights = torch.tensor(LUMINANCE)
        pixels = torch.cat([(chunk * weights).sum(3, keepdim=True).round().byte() for chunk in pixels.split(CHUNK)])
    values = pixels.permute(0, 3, 1, 2).contiguous()
    return PrivateRows(values, labels, units[places.numpy()], len(shards.manifest.classes))


def synthetic_images(
    rival: Rival, draw: Callable[[Tensor], Tensor], mechanism: Mechanism, count: int, size: int, seed: int
) -> Iterator[tuple[np.ndarray, int]]:
    """uint8 images [size, size, channels] with their labels, in the noisy proportions unless the method fixes them."""
    if rival.per_class:
        batches = [torch.arange(mechanism.rows.classes).repeat(rival.per_class)]
    else:
        batches = list(spread_labels(mechanism.counts.cpu().double(), count, seed).split(CHUNK))
    for labels in batches:
        with torch.no_grad():
            drawn = draw(labels.to(mechanism.device))
        for image, label in zip(drawn.cpu(), labels.tolist(), strict=True):
            enlarged = F.interpolate(image[None], size, mode="bicubic")[0]
            yield enlarged.clamp(-1, 1).add(1).mul(127.5).round().byte().permute(1, 2, 0).numpy(), label
