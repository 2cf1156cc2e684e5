"""Whole sets of images in memory, as pixels or as an extractor's features."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.embedding.extractors import POOLED
from vpntk_dist.embedding.feature_map import PIXELS, Compute, FeatureMap
from vpntk_dist.embedding.reader import Reader
from vpntk_dist.embedding.recipe import ExtractorSpec, Recipe
from vpntk_dist.embedding.weights import Weights
from vpntk_shards import ShardSet, open_shards, pack

logger = logging.getLogger("vpntk")


@contextmanager
def opened(location: str | Path) -> Iterator[ShardSet]:
    """Shards as they are, or class folders packed into a temporary folder."""
    folder = Path(location)
    if not folder.is_dir() or (folder / "manifest.json").exists() or not any(p.is_dir() for p in folder.iterdir()):
        yield open_shards(location)
        return
    with tempfile.TemporaryDirectory() as scratch:
        pack(folder, Path(scratch) / "shards")
        yield open_shards(Path(scratch) / "shards")


def load_pixels(shards: ShardSet, size: int) -> tuple[Tensor, Tensor]:
    """uint8 images [n, size, size, 3] and their labels."""
    feature_map = FeatureMap(Recipe("", size, 0, (), None), 1, Compute(torch.device("cpu")))
    return _load(Reader(shards, feature_map), PIXELS)


def load_features(
    shards: ShardSet, size: int, spec: ExtractorSpec, weights: Weights | str | None, cache: str | Path | None = None
) -> tuple[Tensor, Tensor]:
    """Pooled features of norm 1, and their labels."""
    reader = Reader(shards, FeatureMap(Recipe("", size, 0, (), spec), 1, Compute(Ranks.alone().device), weights))
    if cache is not None:
        reader.keep([POOLED], Path(cache))
    return _load(reader, POOLED)


def _load(reader: Reader, source: str) -> tuple[Tensor, Tensor]:
    shards = reader.shards
    found: dict[int, list[tuple[Tensor, Tensor]]] = {}
    with Ranks.alone().progress("read", shards.manifest.count, "image") as bar:
        for block, batches in reader.read(range(len(shards.blocks)), [source]):
            for batch in batches:
                rows = batch.sources[source][batch.usable]
                if source == PIXELS:
                    rows = rows.mul(255).round().byte().permute(0, 2, 3, 1)
                found.setdefault(block, []).append((rows.cpu(), batch.labels[batch.usable].cpu()))
                bar.update(batch.count)
    pairs = [pair for block in sorted(found) for pair in found[block]]
    if not (count := sum(len(labels) for _, labels in pairs)):
        raise UserError(f"{shards.location} holds no readable image. Check the path.")
    if count < shards.manifest.count:
        logger.warning("Private: %d unreadable images are left out.", shards.manifest.count - count)
    return torch.cat([rows for rows, _ in pairs]), torch.cat([labels for _, labels in pairs])
