"""Blocks of shards to batches of signals, through a private cache, so that an image is decoded only once."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.decoding import decode_blocks, default_workers
from vpntk_dist.engine.extractors import reads_extractor
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.row_cache import RowCache
from vpntk_dist.engine.signals import ancestry, find_signal
from vpntk_dist.release.recipe import PIXELS
from vpntk_kernels import stretch
from vpntk_shards import ShardSet, decode_square

_ABOUT = ("labels", "person_images", "usable")


@dataclass(frozen=True)
class Batch:
    """Always the reader's batch size in rows, so that no sample's rounding depends on how many others there are."""

    signals: Tensors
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
        self.shards, self.feature_map, self.device = shards, feature_map, feature_map.compute.device
        self.batch_size = batch_size or default_batch_size(feature_map)
        self.workers = default_workers(self.device) if workers is None else workers
        self.cache = RowCache(self.device)

    def keep(self, names: Collection[str], folder: Path, durable: bool = True) -> None:
        """Keep these signals of each block that is read, and use what was kept. The folder is private."""
        for name in set(names) - set(self.cache.names):
            key = digest([self.shards.manifest.fingerprint, self._made_with(name), [name]])
            self.cache.keep(name, folder / f"rows-{key}", durable)

    def read(self, blocks: Sequence[int], names: Collection[str]) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Each block with its batches. Use up a block's batches before taking the next."""
        wanted = sorted({*names, *self.cache.names})
        found = {block: self.cache.found(block) for block in blocks}
        fresh = [
            block for block in blocks if not found[block] or PIXELS in self.feature_map.route(wanted, found[block])
        ]
        try:
            for block in sorted(set(blocks) - set(fresh)):
                yield block, self._batches(block, {}, found[block], names)
            size, pin = self.feature_map.recipe.size, self.device.type == "cuda"
            decoded = decode_blocks(self.shards, fresh, size, self.workers, pin) if fresh else ()
            for block, pixels in zip(fresh, decoded, strict=True):
                yield block, self._batches(block, pixels, found[block], names)
        finally:
            self.cache.flush()

    def _batches(self, block: int, decoded: Tensors, found: set[str], names: Collection[str]) -> Iterator[Batch]:
        """Compute what the cache lacks, from what it has and from the `decoded` images, if there are any."""
        to_keep = [name for name in self.cache.names if name not in found]
        route = self.feature_map.route([*names, *to_keep], found)
        loaded = found & {*names, *(need for name in route for need in self.feature_map.needs(name))}
        stored = dict(decoded)
        for name in sorted(loaded) or sorted(found)[:1]:  # Each holds the labels too.
            rows = self.cache.get(name, block)
            usable = rows["usable"].to(self.device)
            stored |= rows | {"usable": stored["usable"] & usable if "usable" in stored else usable}
        kept: list[Tensors] = []
        for rows, count in self._padded(stored):
            if route:
                self._compute(rows, route, loaded, sorted({*names, *to_keep}))
            if to_keep:
                kept.append({name: rows[name][:count] for name in (*_ABOUT, *to_keep)})
            yield Batch(
                {name: rows[name] for name in names}, rows["labels"], rows["person_images"], rows["usable"], count
            )
        for name in to_keep if kept else ():
            self.cache.put(name, block, {key: torch.cat([rows[key] for rows in kept]) for key in (*_ABOUT, name)})

    @torch.no_grad()
    def _compute(self, rows: Tensors, route: list[str], loaded: set[str], names: list[str]) -> None:
        """Add the named signals to `rows`, and mark the samples that cannot be used."""
        known, checks = {name: rows[name] for name in loaded}, [rows["usable"]] if "usable" in rows else []
        if PIXELS in route:
            images = stretch(rows["canvas"], rows["sides"], torch.float32, backend=self.feature_map.compute.backend)
            known |= self.feature_map.signals(images, [PIXELS])
            checks.append(rows["sides"] > 0)
        made = {name: t for name, t in self.feature_map.derive(known, names).items() if name in route}
        # One sum per row is much cheaper than a test of every value, and a NaN or an infinity survives it.
        checks += [t.sum(tuple(range(1, t.ndim)), dtype=torch.float32).isfinite() for t in made.values()]
        rows |= made | {"usable": torch.stack(checks).all(0)}

    def _padded(self, block: Tensors) -> Iterator[tuple[Tensors, int]]:
        for start in range(0, len(block["labels"]), self.batch_size):
            rows = {n: t[start : start + self.batch_size].to(self.device, non_blocking=True) for n, t in block.items()}
            if missing := self.batch_size - len(rows["labels"]):
                rows = {name: torch.cat([t, t.new_zeros(missing, *t.shape[1:])]) for name, t in rows.items()}
            yield rows, self.batch_size - missing

    def _made_with(self, name: str) -> list[object]:
        """All that decides a signal's rows, besides the images and any earlier rounds."""
        recipe, parts = self.feature_map.recipe, ancestry([name], self.feature_map.recipe.signals)
        is_deep = any(map(reads_extractor, parts))
        extractor = [msgspec.to_builtins(recipe.extractor), str(self.feature_map.extractor.dtype)] if is_deep else []
        specs = [msgspec.to_builtins(spec) for part in parts if (spec := find_signal(part, recipe.signals))]
        own = [] if reads_extractor(name) else [recipe.channels, recipe.seed, specs]
        return [recipe.size, *extractor, *own]


def default_batch_size(feature_map: FeatureMap) -> int:
    """A power of two up to a block's 256 images. On a CPU, small batches keep activations in the cache."""
    recipe = feature_map.recipe
    side = recipe.extractor.side if recipe.extractor else recipe.size
    pixels = 2**24 if feature_map.compute.device.type == "cuda" else 2**19
    return min(256, 1 << max(0, (pixels // side**2).bit_length() - 1))


def decode_images(stored: Sequence[bytes | None], size: int, device: torch.device) -> tuple[Tensor, list[bool]]:
    """Images [n, 3, size, size] in [0, 1], and whether each could be read."""
    canvas, sides = torch.zeros(len(stored), size, size, 3, dtype=torch.uint8), [0] * len(stored)
    for row, data in enumerate(stored):
        if data and (pixels := decode_square(data, size)) is not None:
            side = sides[row] = len(pixels)
            canvas[row, :side, :side] = torch.from_numpy(pixels)
    images = stretch(canvas.to(device), torch.tensor(sides, dtype=torch.int32).to(device), torch.float32)
    return images, [side > 0 for side in sides]
