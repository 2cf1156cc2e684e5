"""Shards to the rows that a rival reads, and what it draws back to pixels."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.classifier.rounds import WAVELET_WEIGHT
from vpntk_dist.classifier.scattering import Scattering
from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.drawing.sampling import spread_labels
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation.image_sets import Rows, feature_rows, joined, pixel_batches, pixel_rows
from vpntk_dist.methods.rivals.generator import MID_GREY, padded
from vpntk_dist.methods.rivals.mechanism import Mechanism, PrivateRows, Rival
from vpntk_dist.release.recipe import NO_EXTRACTOR, ExtractorSpec
from vpntk_shards import ShardSet, shard_hashes

#: The default of `--size`.
SIZE = 64
#: An extractor is never fed at less than this side.
LEAST_SIDE = 64
#: Small images that are drawn or converted at once.
CHUNK = 1024
#: Images that are held at full size.
BATCH = 64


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
    units = units_of(shards, unit)
    pixels, labels, places = pixel_rows(shards, side)
    if shards.manifest.grey:
        pixels = torch.cat([_bytes(chunk.float().mean(3, keepdim=True)) for chunk in pixels.split(CHUNK)])
    values = pixels.permute(0, 3, 1, 2).contiguous()
    return PrivateRows(values, labels, units[places.numpy()], len(shards.manifest.classes))


def read_features(shards: ShardSet, options: EmbedOptions, grey: bool, device: torch.device) -> Rows:
    """What the classifier of `--preset images` reads: wavelets, and the extractor's features if one is named."""
    size = options.size or SIZE
    scattering = Scattering(1 if grey else 3).to(device)

    def wavelets(pixels: Tensor) -> Tensor:
        images = padded(pixels.to(device).permute(0, 3, 1, 2) / 255, BATCH)
        with torch.no_grad():
            return scattering(images.mean(1, keepdim=True) if grey else images)[: len(pixels)].cpu()

    batches = (
        batch._replace(values=torch.cat([wavelets(pixels) for pixels in batch.values.split(BATCH)]))
        for batch in pixel_batches(shards, size)
        if len(batch.labels)
    )
    rows = joined(batches, shards.manifest.count)
    if options.extractor in (None, NO_EXTRACTOR):
        return rows
    weights = find_weights(str(options.extractor))
    spec = ExtractorSpec(weights.name, weights.sha256, max(size, LEAST_SIDE))
    deep = feature_rows(shards, size, spec, weights, options.cache)
    shallow = rows.values[torch.isin(rows.places, deep.places)]
    return deep._replace(
        values=torch.cat([deep.values * (1 - WAVELET_WEIGHT) ** 0.5, shallow * WAVELET_WEIGHT**0.5], 1)
    )


def drawn_images(
    rival: Rival, draw: Callable[[Tensor], Tensor], mechanism: Mechanism, count: int, seed: int
) -> Tensors:
    """uint8 `images` and their `labels`, in the noisy proportions unless the method fixes them."""
    if rival.per_class:
        batches = [torch.arange(mechanism.rows.classes).repeat(rival.per_class)]
    else:
        batches = list(spread_labels(mechanism.counts.cpu().double(), count, seed).split(CHUNK))
    with torch.no_grad():
        images = [_bytes((draw(labels.to(mechanism.device)) + 1) * MID_GREY).cpu() for labels in batches]
    return {"images": torch.cat(images), "labels": torch.cat(batches)}


def enlarged(drawn: Tensors, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Each image as [size, size, channels], with its label."""
    for images, labels in zip(drawn["images"].split(BATCH), drawn["labels"].split(BATCH), strict=True):
        pixels = _bytes(F.interpolate(images.float(), size, mode="bicubic")).permute(0, 2, 3, 1).contiguous()
        yield from zip(pixels.numpy(), labels.tolist(), strict=True)


def _bytes(values: Tensor) -> Tensor:
    return values.nan_to_num().clamp(0, 255).round().byte()
