"""Sets of images as a classifier takes them: pixels, or an extractor's features."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import PIXELS, Compute, FeatureMap
from vpntk_dist.engine.reader import Reader
from vpntk_dist.engine.weights import Weights
from vpntk_dist.release.recipe import ExtractorSpec, Recipe
from vpntk_shards import Reading, ShardSet, open_shards, pack, splits

logger = logging.getLogger("vpntk")


@contextmanager
def opened(location: str | Path, split: str | None = None, reading: Reading | None = None) -> Iterator[ShardSet]:
    """Shards as they are, or class folders packed into a temporary folder: their `split`, if they have splits."""
    folder = Path(location)
    if not folder.is_dir() or (folder / "manifest.json").exists() or not any(p.is_dir() for p in folder.iterdir()):
        yield open_shards(location)
        return
    with tempfile.TemporaryDirectory() as scratch:
        split = split if splits(folder) else None
        pack(folder, Path(scratch) / "shards", split=split, **(reading or Reading()).as_json())
        yield open_shards(Path(scratch) / "shards")


class Rows(NamedTuple):
    """The readable images of a set, in stored order."""

    values: Tensor
    labels: Tensor
    #: Each row's place among all images of the set.
    places: Tensor


def load_pixels(shards: ShardSet, size: int) -> tuple[Tensor, Tensor]:
    """uint8 images [n, size, size, 3] and their labels."""
    return pixel_rows(shards, size)[:2]


def load_features(
    shards: ShardSet, size: int, spec: ExtractorSpec, weights: Weights | str | None, cache: str | Path | None = None
) -> tuple[Tensor, Tensor]:
    """Pooled features of norm 1, and their labels."""
    return feature_rows(shards, size, spec, weights, cache)[:2]


def pixel_rows(shards: ShardSet, size: int, only: Tensor | None = None) -> Rows:
    """All images as uint8 [n, size, size, 3], or those at the places `only`."""
    batches = pixel_batches(shards, size)
    if only is not None:
        batches = (Rows(*(part[torch.isin(rows.places, only)] for part in rows)) for rows in batches)
    return joined(batches, shards.manifest.count if only is None else len(only))


def feature_rows(
    shards: ShardSet, size: int, spec: ExtractorSpec, weights: Weights | str | None, cache: str | Path | None = None
) -> Rows:
    return joined(_batches(shards, size, spec, weights, cache), shards.manifest.count)


def pixel_batches(shards: ShardSet, size: int) -> Iterator[Rows]:
    for rows in _batches(shards, size):
        yield rows._replace(values=rows.values.mul(255).round().byte().permute(0, 2, 3, 1).expand(-1, -1, -1, 3))


def joined(batches: Iterator[Rows], most: int) -> Rows:
    """At most `most` rows in all. They are copied into place as they come, so that none is held twice."""
    whole, count = None, 0
    for rows in batches:
        whole = whole or Rows(*(torch.empty(most, *part.shape[1:], dtype=part.dtype) for part in rows))
        for target, part in zip(whole, rows, strict=True):
            target[count : count + len(part)] = part
        count += len(rows.labels)
    assert whole is not None
    in_order = bool((whole.places[:count].diff() > 0).all())  # Cached blocks come first.
    return Rows(*(part[slice(count) if in_order else whole.places[:count].argsort()] for part in whole))


def _batches(
    shards: ShardSet,
    size: int,
    spec: ExtractorSpec | None = None,
    weights: Weights | str | None = None,
    cache: str | Path | None = None,
) -> Iterator[Rows]:
    """Pooled features, or without `spec` pixels in [0, 1]."""
    signal, device = (POOLED, Ranks.alone().device) if spec else (PIXELS, torch.device("cpu"))
    reader = Reader(shards, FeatureMap(Recipe("", size, 0, (), spec), 1, Compute(device), weights))
    if cache is not None:
        reader.keep([signal], Path(cache))
    starts, count = list(accumulate((block.count for block in shards.blocks), initial=0)), 0
    with Ranks.alone().progress("read", shards.manifest.count, "image") as bar:
        for block, batches in reader.read(range(len(shards.blocks)), [signal]):
            for batch in batches:
                kept = batch.usable.nonzero()[:, 0]
                yield Rows(batch.signals[signal][kept].cpu(), batch.labels[kept].cpu(), kept.cpu() + starts[block])
                starts[block] += batch.count
                count += len(kept)
                bar.update(batch.count)
    if not count:
        raise UserError(f"{shards.location} holds no readable image. Check the path.")
    if count < shards.manifest.count:
        logger.warning("Private: %d unreadable images are left out.", shards.manifest.count - count)
