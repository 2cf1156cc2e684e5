"""Sets of images as a judge takes them: pixels, or an extractor's features.

Where a function takes `ranks`, each of them reads its share of the blocks, and only rank 0 gets the rows.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import IO, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.machine import cores_per_rank
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import read_json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.drawing.card import FOLDERS, rows_in_folders
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.decoding import default_workers
from vpntk_dist.engine.releasing.reader import Reader, decode_images
from vpntk_dist.engine.weights import Weights
from vpntk_dist.release.recipe import PIXELS, ExtractorSpec, Recipe
from vpntk_shards import KEEP_ALL, Reading, ShardSet, decode_whole, open_shards, pack, splits, write_manifest
from vpntk_shards.tars import write_tar

logger = logging.getLogger("vpntk")
_CPU = torch.device("cpu")
#: Whole or chosen images are taken this many at a time. Small batches keep activations in a CPU's cache.
_CPU_BATCH = 8
_GPU_BATCH = 128
Through = Callable[[Tensor], Tensor]


class Rows(NamedTuple):
    """The readable images of a set, in stored order."""

    values: Tensor
    labels: Tensor
    #: Each row's place among all images of the set.
    places: Tensor

    @staticmethod
    def none() -> "Rows":
        return Rows(torch.empty(0), torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.long))


@contextmanager
def opened(location: str | Path, split: str | None = None, reading: Reading | None = None) -> Iterator[ShardSet]:
    """Shards as they are, or class folders packed into a temporary folder: their `split`, if they have splits."""
    folder = Path(location)
    if not folder.is_dir() or (folder / "manifest.json").exists() or not any(p.is_dir() for p in folder.iterdir()):
        yield read_like(reading, open_shards(location)) if reading else open_shards(location)
        return
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "shards"
        if (folder / FOLDERS).exists():
            _pack_synthetic(folder, out)
        else:
            split = split if splits(folder) else None
            pack(folder, out, split=split, allow_flat=True, keep=KEEP_ALL, **vars(reading or Reading()))
        yield open_shards(out)


def _pack_synthetic(folder: Path, out: Path) -> None:
    """The shards that `sample` would have written in place of these folders."""
    about = read_json(folder / FOLDERS, "synthetic folders", ["classes"])
    files = rows_in_folders(folder, about["classes"])
    if not files:
        raise UserError(f"{folder} holds no readable image. Check the path.")
    out.mkdir()
    tar = write_tar(out, 0, 0, ({"png": (folder / file).read_bytes(), "cls": b"%d" % label} for file, label in files))
    write_manifest([tar], out, about["classes"], extra=about)


def read_like(reading: Reading, real: ShardSet) -> ShardSet:
    """Real images, made square as the training images were. What else `pack` did to them cannot be undone."""
    if real.manifest.fit != "pad":  # Older shards hold padded pixels.
        real = ShardSet(real.location, replace(real.manifest, fit=reading.fit))
    ours = vars(reading)
    theirs = vars(replace(real.manifest.reading, grey=reading.grey and real.manifest.grey))
    if differing := [f"--{name}" for name in ours if ours[name] != theirs[name]]:
        logger.warning(
            "These images were packed with another %s than the training images, which may lower the scores.",
            " and ".join(differing),
        )
    return real


def drawn_places(among: int, count: int, *key: object) -> Tensor:
    return torch.randperm(among, generator=torch.Generator().manual_seed(seeds.derive(*key)))[:count]


def pixel_rows(shards: ShardSet, size: int, only: Tensor | None = None, ranks: Ranks | None = None) -> Rows:
    """All images as uint8 [n, size, size, 3], or those at the places `only`."""
    return whole_set(shards, pixel_batches(shards, size, ranks, only=only), ranks, only)


def feature_rows(
    shards: ShardSet,
    size: int,
    spec: ExtractorSpec,
    weights: Weights | str | None,
    cache: str | Path | None = None,
    ranks: Ranks | None = None,
) -> Rows:
    """Pooled features of norm 1, as a release of that size reads them."""
    ranks = ranks or Ranks.alone()

    def batches() -> Iterator[Rows]:
        reader = Reader(shards, FeatureMap(Recipe("", size, 0, (), spec), 1, Compute(ranks.device), weights))
        if cache is not None:
            reader.keep([POOLED], Path(cache))
        yield from _batches(reader, POOLED, ranks, Tensor.float)

    return whole_set(shards, batches(), ranks)


def pixel_batches(
    shards: ShardSet,
    size: int,
    ranks: Ranks | None = None,
    through: Through | None = None,
    only: Tensor | None = None,
    extractor: ExtractorSpec | None = None,
) -> Iterator[Rows]:
    """This rank's images as uint8 [n, size, size, 3], or what `through` makes of batches of them in [0, 1].

    Smaller ones are enlarged as for a release with that `extractor`.
    """
    ranks = ranks or Ranks.alone()
    recipe = Recipe("", size, 0, (), extractor)
    convert = through or as_bytes

    def decode(files: list[bytes]) -> tuple[Tensor, list[bool]]:
        images, readable = decode_images(files, size, _CPU, shards.manifest.fit, recipe.enlarging)
        return convert(images).cpu(), readable

    if only is not None:
        return _chosen_batches(shards, only, ranks, decode)
    feature_map = FeatureMap(recipe, 1, Compute(_CPU))
    return _batches(Reader(shards, feature_map, workers=default_workers(ranks.device)), PIXELS, ranks, convert)


def whole_batches(
    shards: ShardSet,
    transform: Callable[[Image.Image], Tensor],
    only: Tensor | None,
    ranks: Ranks,
    through: Through = Tensor.contiguous,
) -> Iterator[Rows]:
    """What `through` makes of batches of this rank's images, each taken at its full size and transformed."""

    def transformed(file: bytes) -> Tensor | None:
        image = decode_whole(file, shards.manifest.fit)
        return None if image is None else transform(image)

    with ThreadPoolExecutor(cores_per_rank()) as threads:
        blank = transform(Image.new("RGB", (1, 1)))

        def decode(files: list[bytes]) -> tuple[Tensor, list[bool]]:
            images = list(threads.map(transformed, files))
            batch = torch.stack([blank if image is None else image for image in images])
            return through(batch), [image is not None for image in images]

        yield from _chosen_batches(shards, torch.arange(shards.manifest.count) if only is None else only, ranks, decode)


def whole_set(
    shards: ShardSet,
    batches: Iterator[Rows],
    ranks: Ranks | None,
    only: Tensor | None = None,
    keep: Callable[[Rows], Rows] | None = None,
) -> Rows:
    """All ranks' batches of a set, or of its places `only`, joined."""
    ranks = ranks or Ranks.alone()
    count = shards.manifest.count if only is None else len(only)
    rows = joined(batches, count, ranks, keep)
    require_readable(shards, rows, count, ranks)
    return rows


def require_readable(shards: ShardSet, rows: Rows, asked: int, ranks: Ranks) -> None:
    """Refuse a set with no readable image."""

    def check() -> None:
        if not len(rows.labels):
            raise UserError(f"{shards.location} holds no readable image. Check the path.")
        if len(rows.labels) < asked:
            logger.warning("Private: %d unreadable images are left out.", asked - len(rows.labels))

    ranks.main(check)


def joined(
    batches: Iterator[Rows], most: int, ranks: Ranks | None = None, keep: Callable[[Rows], Rows] | None = None
) -> Rows:
    """At most `most` rows in all, or what `keep` leaves of them. They are copied into place, so none is held twice."""
    whole = Rows.none()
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

    def __init__(
        self, shards: ShardSet, batches: Iterator[Rows], size: int, only: Tensor | None, file: IO[bytes], ranks: Ranks
    ) -> None:
        self._file = file
        self._size = size
        self._length = 3 * size**2
        self._offsets, self.labels, _ = whole_set(shards, batches, ranks, only, self._written)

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


def _batches(reader: Reader, signal: str, ranks: Ranks, convert: Through) -> Iterator[Rows]:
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


def _chosen_batches(
    shards: ShardSet, places: Tensor, ranks: Ranks, decode: Callable[[list[bytes]], tuple[Tensor, list[bool]]]
) -> Iterator[Rows]:
    """Blocks that hold none of the places are not read. No batch spans two, so the ranks' number changes none."""
    starts = _starts(shards)
    ordered = places.sort().values
    by_block = ordered.tensor_split(torch.searchsorted(ordered, torch.tensor(starts[1:-1], dtype=torch.long)))
    own = [(block, wanted) for block, wanted in enumerate(by_block) if len(wanted)][ranks.rank :: ranks.size]
    with ranks.progress("read", sum(len(wanted) for _, wanted in own), "image") as progress:
        for block, wanted in own:
            stored = shards.read(block)
            for batch in wanted.split(batch_size(ranks.device)):
                samples = [stored[place - starts[block]] for place in batch.tolist()]
                values, readable = decode([sample.data for sample in samples])
                labels = torch.tensor([sample.label for sample in samples])
                yield Rows(*(part[torch.tensor(readable)] for part in (values, labels, batch)))
                progress.update(len(batch))


def batch_size(device: torch.device) -> int:
    return _GPU_BATCH if device.type == "cuda" else _CPU_BATCH


def _starts(shards: ShardSet) -> list[int]:
    """The place of each block's first image, and then the count."""
    return list(accumulate((block.count for block in shards.blocks), initial=0))


def as_bytes(images: Tensor) -> Tensor:
    """[n, 1 or 3, side, side] in [0, 1] to uint8 [n, side, side, 3]."""
    return images.mul(255).round().byte().permute(0, 2, 3, 1).expand(-1, -1, -1, 3)
