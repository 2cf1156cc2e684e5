"""Sets of images as a judge takes them: pixels, or an extractor's features.

Where a function takes `ranks`, each of them reads its share of the blocks, and only rank 0 gets the rows.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.reader import Reader, decode_images
from vpntk_dist.engine.weights import Weights
from vpntk_dist.release.recipe import PIXELS, ExtractorSpec, Recipe
from vpntk_shards import Reading, Sample, ShardSet, decode_square, open_shards, pack, splits, write_shards

logger = logging.getLogger("vpntk")
_CPU = torch.device("cpu")
#: Chosen images are decoded this many at a time.
_BATCH = 64


class Rows(NamedTuple):
    """The readable images of a set, in stored order."""

    values: Tensor
    labels: Tensor
    #: Each row's place among all images of the set.
    places: Tensor


@contextmanager
def opened(location: str | Path, split: str | None = None, reading: Reading | None = None) -> Iterator[ShardSet]:
    """Shards as they are, or class folders packed into a temporary folder: their `split`, if they have splits."""
    folder = Path(location)
    if not folder.is_dir() or (folder / "manifest.json").exists() or not any(p.is_dir() for p in folder.iterdir()):
        yield open_shards(location)
        return
    with tempfile.TemporaryDirectory() as scratch:
        split = split if splits(folder) else None
        pack(folder, Path(scratch) / "shards", split=split, allow_flat=True, **(reading or Reading()).as_json())
        yield open_shards(Path(scratch) / "shards")


@contextmanager
def at_most(shards: ShardSet, count: int | None, size: int, seed: int) -> Iterator[ShardSet]:
    """The set itself, or `count` of its images, drawn at random and reduced to `size`, as temporary shards."""
    if count is None or count >= shards.manifest.count:
        yield shards
        return
    samples = _samples_at(shards, drawn_places(shards.manifest.count, count, "subset", seed))
    decoded = ((decode_square(sample.data, size), sample.label) for sample, _ in samples)
    with tempfile.TemporaryDirectory() as scratch:
        readable = ((pixels, label) for pixels, label in decoded if pixels is not None)
        write_shards(readable, Path(scratch), shards.manifest.classes)
        yield open_shards(scratch)


def compare_readings(reading: Reading, real: ShardSet) -> None:
    """Warn if test images were not read as the training images were."""
    ours = reading.as_json()
    theirs = replace(real.manifest.reading, grey=reading.grey and real.manifest.grey).as_json()
    if differing := [f"--{name}" for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        logger.warning(
            "These images were packed with another %s than the training images, which may lower the scores.",
            " and ".join(differing),
        )


def drawn_places(among: int, count: int, *key: object) -> Tensor:
    return torch.randperm(among, generator=torch.Generator().manual_seed(seeds.derive(*key)))[:count]


def pixel_rows(shards: ShardSet, size: int, only: Tensor | None = None, ranks: Ranks | None = None) -> Rows:
    """All images as uint8 [n, size, size, 3], or those at the places `only`."""
    if only is not None:
        return joined(_chosen_batches(shards, size, only), len(only))
    return whole_set(shards, pixel_batches(shards, size, ranks), ranks)


def feature_rows(
    shards: ShardSet,
    size: int,
    spec: ExtractorSpec,
    weights: Weights | str | None,
    cache: str | Path | None = None,
    ranks: Ranks | None = None,
) -> Rows:
    """Pooled features of norm 1."""
    ranks = ranks or Ranks.alone()

    def batches() -> Iterator[Rows]:
        reader = Reader(shards, FeatureMap(Recipe("", size, 0, (), spec), 1, Compute(ranks.device), weights))
        if cache is not None:
            reader.keep([POOLED], Path(cache))
        yield from _batches(reader, POOLED, ranks, Tensor.float)

    return whole_set(shards, batches(), ranks)


def pixel_batches(
    shards: ShardSet, size: int, ranks: Ranks | None = None, through: Callable[[Tensor], Tensor] | None = None
) -> Iterator[Rows]:
    """This rank's images as uint8 [n, size, size, 3], or what `through` makes of batches of one shape in [0, 1]."""
    reader = Reader(shards, FeatureMap(Recipe("", size, 0, (), None), 1, Compute(_CPU)))
    return _batches(reader, PIXELS, ranks or Ranks.alone(), through or as_bytes)


def whole_set(
    shards: ShardSet, batches: Iterator[Rows], ranks: Ranks | None, keep: Callable[[Rows], Rows] | None = None
) -> Rows:
    """All ranks' batches of a set, joined. Refuses a set with no readable image."""
    ranks = ranks or Ranks.alone()
    rows = joined(batches, shards.manifest.count, ranks, keep)
    readable = ranks.broadcast(len(rows.labels))

    def check() -> None:
        if not readable:
            raise UserError(f"{shards.location} holds no readable image. Check the path.")
        if readable < shards.manifest.count:
            logger.warning("Private: %d unreadable images are left out.", shards.manifest.count - readable)

    ranks.main(check)
    return rows


def joined(
    batches: Iterator[Rows], most: int, ranks: Ranks | None = None, keep: Callable[[Rows], Rows] | None = None
) -> Rows:
    """At most `most` rows in all, or what `keep` leaves of them. They are copied into place, so none is held twice."""
    whole = Rows(torch.empty(0), torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.long))
    count = 0

    def take(rows: Rows) -> None:
        nonlocal whole, count
        rows = keep(rows) if keep else rows
        if not count:
            whole = Rows(*(torch.empty(most, *part.shape[1:], dtype=part.dtype) for part in rows))
        for target, part in zip(whole, rows, strict=True):
            target[count : count + len(part)] = part
        count += len(rows.labels)

    (ranks or Ranks.alone()).funnel(batches, take)
    places = whole.places[:count]
    is_in_order = bool((places.diff() > 0).all())  # Cached blocks come first, and ranks take turns.
    order = slice(count) if is_in_order else places.argsort()
    return Rows(*(part[order] for part in whole))


class Spool:
    """Images in a temporary file, so that a set of any size takes the memory of one batch.

    It is indexed like a uint8 tensor [n, size, size, 3], by a tensor of row numbers.
    """

    def __init__(self, shards: ShardSet, size: int, file: IO[bytes], ranks: Ranks) -> None:
        self._file = file
        self._size = size
        self._length = 3 * size**2
        self._offsets, self.labels, _ = whole_set(shards, pixel_batches(shards, size, ranks), ranks, self._written)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> Tensor:
        data = bytearray()
        for offset in self._offsets[rows].tolist():
            self._file.seek(offset)
            data += self._file.read(self._length)
        return torch.frombuffer(data, dtype=torch.uint8).view(-1, self._size, self._size, 3)

    def _written(self, rows: Rows) -> Rows:
        offsets = self._file.tell() + self._length * torch.arange(len(rows.labels))
        self._file.write(rows.values.numpy().tobytes())
        return rows._replace(values=offsets)


@contextmanager
def spooled(shards: ShardSet, size: int, ranks: Ranks) -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(shards, size, file, ranks)


def _batches(reader: Reader, signal: str, ranks: Ranks, convert: Callable[[Tensor], Tensor]) -> Iterator[Rows]:
    blocks = reader.shards.blocks
    starts = _starts(reader.shards)
    own = range(ranks.rank, len(blocks), ranks.size)
    with ranks.progress("read", sum(blocks[block].count for block in own), "image") as progress:
        for block, batches in reader.read(own, [signal]):
            start = starts[block]
            for batch in batches:
                kept = batch.usable.nonzero()[:, 0].cpu()
                yield Rows(convert(batch.signals[signal]).cpu()[kept], batch.labels.cpu()[kept], start + kept)
                start += batch.count
                progress.update(batch.count)


def _chosen_batches(shards: ShardSet, size: int, places: Tensor) -> Iterator[Rows]:
    chosen = _samples_at(shards, places)
    while batch := list(islice(chosen, _BATCH)):
        images, readable = decode_images([sample.data for sample, _ in batch], size, _CPU)
        labels = torch.tensor([sample.label for sample, _ in batch])
        rows = Rows(as_bytes(images), labels, torch.tensor([place for _, place in batch]))
        yield Rows(*(part[torch.tensor(readable)] for part in rows))


def _samples_at(shards: ShardSet, places: Tensor) -> Iterator[tuple[Sample, int]]:
    """In stored order, each with its place. Blocks that hold none of them are not read."""
    starts = _starts(shards)
    ordered = places.sort().values
    edges = torch.searchsorted(ordered, torch.tensor(starts[1:-1], dtype=torch.long))
    for block, wanted in enumerate(ordered.tensor_split(edges)):
        samples = shards.read(block) if len(wanted) else []
        yield from ((samples[place - starts[block]], place) for place in wanted.tolist())


def _starts(shards: ShardSet) -> list[int]:
    """The place of each block's first image, and then the count."""
    return list(accumulate((block.count for block in shards.blocks), initial=0))


def as_bytes(images: Tensor) -> Tensor:
    """[n, 1 or 3, side, side] in [0, 1] to uint8 [n, side, side, 3]."""
    return images.mul(255).round().byte().permute(0, 2, 3, 1).expand(-1, -1, -1, 3)
