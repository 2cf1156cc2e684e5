"""Blocks of shards to batches of sources, with a private cache so that an image is decoded only once."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common.errors import require_range
from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.embedding.decoding import decode_blocks, default_workers
from vpntk_dist.embedding.feature_map import FeatureMap
from vpntk_kernels import stretch
from vpntk_shards import ShardSet


@dataclass(frozen=True)
class Batch:
    """Always the reader's batch size in rows, so that no sample's rounding depends on how many others there are."""

    sources: Tensors
    labels: Tensor
    person_images: Tensor
    #: False for padding, and for a sample that is unreadable or not finite.
    usable: Tensor
    #: How many rows are samples. The rest is padding.
    count: int


class Reader:
    def __init__(
        self, shards: ShardSet, feature_map: FeatureMap, batch_size: int | None = None, workers: int | None = None
    ) -> None:
        require_range("--batch-size", batch_size, 1, 2**16)
        require_range("--workers", workers, 0, 1024)
        self.shards, self.feature_map, self.device = shards, feature_map, feature_map.compute.device
        self.batch_size = batch_size or default_batch_size(feature_map)
        self.workers = default_workers(self.device) if workers is None else workers
        self._cache: Path | None = None
        self._kept: Sequence[str] = ()

    def keep(self, names: Collection[str], folder: Path) -> None:
        """Save these sources for each block that is decoded, and use what was saved. The folder is private."""
        recipe, self._kept = self.feature_map.recipe, sorted(names)
        made_with = [recipe.size, msgspec.to_builtins(recipe.extractor), str(self.feature_map.compute.dtype)]
        if names:
            self._cache = folder / f"rows-{digest([self.shards.manifest.fingerprint, made_with, self._kept])}"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._cache.mkdir(0o700, exist_ok=True)

    def read(self, blocks: Sequence[int], names: Collection[str]) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Each block with its batches. Use up a block's batches before taking the next."""
        enough = self._cache is not None and set(names) <= set(self._kept)
        saved = {block for block in blocks if enough and self._file(block).exists()}
        for block in sorted(saved):
            yield block, (self._batch(rows, count) for rows, count in self._padded(read_tensors(self._file(block))))
        rest = [block for block in blocks if block not in saved]
        decoded = decode_blocks(
            self.shards, rest, self.feature_map.recipe.size, self.workers, self.device.type == "cuda"
        )
        for block, pixels in zip(rest, decoded, strict=True):
            yield block, self._extracted(block, pixels, sorted({*names, *self._kept}))

    def _extracted(self, block: int, pixels: Tensors, names: Collection[str]) -> Iterator[Batch]:
        kept = []
        for rows, count in self._padded(pixels):
            sides = rows.pop("sides")
            images = stretch(rows.pop("canvas"), sides, torch.float32, backend=self.feature_map.compute.backend)
            with torch.no_grad():
                sources = self.feature_map.sources(images, names)
            # One sum per row is much cheaper than a test of every value, and a NaN or an infinity survives it.
            totals = [source.sum(tuple(range(1, source.ndim)), dtype=torch.float32) for source in sources.values()]
            rows["usable"] = (sides > 0) & torch.stack(totals).isfinite().all(0)
            if self._cache is not None:
                kept.append({name: t[:count] for name, t in (rows | {n: sources[n] for n in self._kept}).items()})
            yield self._batch(rows | sources, count)
        if kept:
            write_tensors(self._file(block), {name: torch.cat([rows[name] for rows in kept]) for name in kept[0]})

    def _padded(self, block: Tensors) -> Iterator[tuple[Tensors, int]]:
        for start in range(0, len(block["labels"]), self.batch_size):
            rows = {n: t[start : start + self.batch_size].to(self.device, non_blocking=True) for n, t in block.items()}
            if missing := self.batch_size - len(rows["labels"]):
                rows = {name: torch.cat([t, t.new_zeros(missing, *t.shape[1:])]) for name, t in rows.items()}
            yield rows, self.batch_size - missing

    @staticmethod
    def _batch(rows: Tensors, count: int) -> Batch:
        labels, person_images, usable = (rows.pop(name) for name in ("labels", "person_images", "usable"))
        return Batch(rows, labels, person_images, usable, count)

    def _file(self, block: int) -> Path:
        assert self._cache is not None
        return self._cache / f"{block}.safetensors"


def default_batch_size(feature_map: FeatureMap) -> int:
    """A power of two up to a block's 256 images. On a CPU, small batches keep activations in the cache."""
    recipe = feature_map.recipe
    side = recipe.extractor.side if recipe.extractor else recipe.size
    pixels = 2**24 if feature_map.compute.device.type == "cuda" else 2**19
    return min(256, 1 << max(0, (pixels // side**2).bit_length() - 1))
