"""Blocks of shards to batches of signals, through a private cache, so that an image is decoded only once."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common.monitor import phase
from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.releasing.decoding import decode_blocks, default_workers
from vpntk_dist.engine.releasing.row_cache import ABOUT, FOLDER_PREFIX, Place, RowCache, joined, merged
from vpntk_dist.engine.releasing.scratch import make_private
from vpntk_dist.engine.resampling import filled
from vpntk_dist.engine.signals import ancestry, find_signal, taps
from vpntk_dist.release.recipe import BILINEAR, PIXELS, Tap
from vpntk_kernels import BLOCK_ROWS
from vpntk_shards import ShardSet, decode_square
from vpntk_shards.threads import in_threads


class Limits(NamedTuple):
    """What a batch may hold on one kind of device."""

    pixels: int
    #: Of cached signals: the rows, and the numbers in any one signal or in a round's partial sums.
    cached_rows: int
    cached_numbers: int


GPU_LIMITS = Limits(pixels=2**24, cached_rows=64 * BLOCK_ROWS, cached_numbers=2**26)
#: Small batches keep activations in a CPU's cache.
CPU_LIMITS = Limits(pixels=2**19, cached_rows=BLOCK_ROWS, cached_numbers=2**23)
#: For views that take all rows at once, files are joined up to this many rows.
_JOINED_ROWS = 8 * BLOCK_ROWS
#: Part of a cache folder's name. It changes with the form of the files.
_CACHE_FORMAT = 2


@dataclass(frozen=True)
class Batch:
    """Of a size that is public, so that no sample's rounding depends on how many others there are.

    Only views that are `unbatched`, whose kernels see to that themselves, get all rows at once.
    """

    signals: Tensors
    labels: Tensor
    person_images: Tensor
    #: False for padding, and for a sample that is unreadable or not finite.
    usable: Tensor
    #: How many rows are samples. The rest is padding.
    count: int

    @staticmethod
    def of(rows: Tensors, names: Collection[str], count: int) -> "Batch":
        return Batch({name: rows[name] for name in names}, rows["labels"], rows["person_images"], rows["usable"], count)


class Reader:
    """`read` starts from images, and `recall` from what the first round kept. Each has a batch size of its own.

    A signal is always computed at the same one of the two, whatever the cache had room for.
    """

    def __init__(
        self, shards: ShardSet, feature_map: FeatureMap, batch_size: int | None = None, workers: int | None = None
    ) -> None:
        self.shards = shards
        self.feature_map = feature_map
        self.device = feature_map.compute.device
        self.batch_size = batch_size or default_batch_size(feature_map)
        self.workers = default_workers(self.device) if workers is None else workers
        self.cache = RowCache(self.device)

    @cached_property
    def cached_batch_size(self) -> int:
        """It depends on the recipe and the kind of device alone."""
        feature_map = self.feature_map
        limits = _limits(self.device)
        later = feature_map.recipe.rounds[1:]
        names = signal_names(view for view in feature_map.recipe.views if view.round)
        kept = feature_map.needed_after(0)
        widest = max(
            (feature_map.samples[name].numel() for name in (*kept, *feature_map.route(names, kept))), default=1
        )
        sums = max((feature_map.numbers(feature_map.recipe.views_of(round)) for round in later), default=1)
        blocks = max(1, limits.cached_numbers // sums)
        return _power_of_two(min(limits.cached_rows, limits.cached_numbers // widest, blocks * BLOCK_ROWS))

    def keep(self, names: Collection[str], folder: Path, durable: bool = True) -> None:
        """Keep these signals of each block that is read, and use what was kept. The folder is private."""
        for name in set(names) - set(self.cache.places):
            self.cache.places[name] = Place(self.folder_of(name, folder), durable=durable)
            make_private(self.cache.places[name].folder)

    def folder_of(self, name: str, home: Path, charge: str = "") -> Path:
        """Where a signal's files lie. One that adapts belongs to one charge's noise."""
        key = [_CACHE_FORMAT, self.shards.manifest.fingerprint, self._made_with(name), name, charge]
        return home / f"{FOLDER_PREFIX}{digest(key)}"

    def read(self, blocks: Sequence[int], names: Collection[str]) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Each block with its batches. Use up a block's batches before taking the next."""
        kept = [name for name in self.cache.places if not self.feature_map.ready_from(name)]
        fresh = []
        try:
            for block in blocks:
                wanted = [*names, *sorted(set(kept) - self.cache.found([block]))]
                if (stored := self._load([block], wanted, without=[PIXELS])) is None:
                    fresh.append((block, wanted))
                else:
                    yield block, self._batches([block], stored, wanted, names, self.batch_size)
            with closing(self._decoded([block for block, _ in fresh])) as decoded:
                for block, wanted in fresh:
                    with phase("decoding"):
                        pixels = next(decoded)
                    stored = (self._load([block], wanted) or {}) | pixels
                    yield block, self._batches([block], stored, wanted, names, self.batch_size)
        finally:
            self.cache.flush()

    def recall(
        self, blocks: Sequence[int], names: Collection[str], unbatched: bool = False
    ) -> Iterator[tuple[Sequence[int], Iterable[Batch]]]:
        """For the rounds after the first: runs of blocks with their batches. What the cache has lost is read again.

        With `unbatched`, rows that need no computing come as they are kept, and all that are in memory as one batch.
        """
        if unbatched and blocks is self.cache.own_blocks:
            count, rows = self.cache.leading(names)
            if count:
                yield blocks[:count], [Batch.of(rows, names, len(rows["labels"]))]
                blocks = blocks[count:]
        sources = self.feature_map.nearest(names, 0)
        lost: list[int] = []
        try:
            for run in self._runs(blocks, max(self.cached_batch_size, _JOINED_ROWS * unbatched)):
                if (stored := self._load(run, names, without=sources)) is None:
                    lost += run
                elif unbatched and stored.keys() >= set(names):
                    yield run, [Batch.of(stored, names, len(stored["labels"]))]
                else:
                    yield run, self._batches(run, stored, names, names, self.cached_batch_size)
            for block, batches in self.read(lost, sources) if lost else ():
                stored = joined([_samples(batch) for batch in batches])
                yield [block], self._batches([block], stored, names, names, self.cached_batch_size)
        finally:
            self.cache.flush()

    def _decoded(self, blocks: Sequence[int]) -> Generator[Tensors, None, None]:
        size = self.feature_map.recipe.size
        yield from decode_blocks(self.shards, blocks, size, self.workers, self.device.type == "cuda")

    def _runs(self, blocks: Sequence[int], most_rows: int) -> Iterator[list[int]]:
        """The blocks in order, as many at a time as have at most so many rows, and at least one."""
        run: list[int] = []
        rows = 0
        for block in blocks:
            count = self.shards.blocks[block].count
            if run and rows + count > most_rows:
                yield run
                run = []
                rows = 0
            run.append(block)
            rows += count
        if run:
            yield run

    def _load(self, blocks: Sequence[int], names: Collection[str], without: Collection[str] = ()) -> Tensors | None:
        """What the cache has on the way to `names`. None if it has nothing, or any of `without` would be computed."""
        while found := self.cache.found(blocks):
            route = self.feature_map.route(names, found)
            if set(route) & set(without):
                break
            useful = found & {*names, *(need for name in route for need in self.feature_map.needs(name))}
            # Each signal holds the labels too.
            parts = [self.cache.get(name, blocks) for name in sorted(useful) or [min(found)]]
            if all(parts):
                return merged(list(filter(None, parts)))
        return None

    def _batches(
        self, blocks: Sequence[int], stored: Tensors, wanted: Collection[str], names: Collection[str], size: int
    ) -> Iterator[Batch]:
        """Compute the `wanted` signals that `stored` lacks, cache those that are kept, and give `names`."""
        feature_map = self.feature_map
        loaded = [name for name in stored if name not in (*ABOUT, "canvas", "sides")]
        route = feature_map.route(wanted, loaded)
        to_keep = [name for name in route if name in self.cache.places]
        kept: list[Tensors] = []
        for rows, count in self._padded(stored, size):
            rows |= {name: feature_map.widened(name, rows[name]) for name in loaded}
            if route:
                self._compute(rows, route, loaded, sorted({*wanted, *to_keep}))
            if to_keep:
                kept.append({key: feature_map.narrowed(key, rows[key][:count]) for key in (*ABOUT, *to_keep)})
            yield Batch.of(rows, names, count)
        if to_keep:
            self._store(blocks, joined(kept), to_keep)

    def _store(self, blocks: Sequence[int], rows: Tensors, names: Collection[str]) -> None:
        start = 0
        for block in blocks:
            stop = start + self.shards.blocks[block].count
            for name in names:
                self.cache.put(name, block, {key: rows[key][start:stop] for key in (*ABOUT, name)})
            start = stop

    @torch.no_grad()
    def _compute(self, rows: Tensors, route: list[str], loaded: list[str], names: list[str]) -> None:
        """Add the named signals to `rows`, and mark the samples that cannot be used."""
        known = {name: rows[name] for name in loaded}
        checks = [rows["usable"]] if "usable" in rows else []
        if PIXELS in route:
            with phase("decoding"):
                enlarging = self.feature_map.recipe.enlarging
                images = filled(rows["canvas"], rows["sides"], enlarging, self.feature_map.compute.backend)
            known |= self.feature_map.signals(images, [PIXELS])
            checks.append(rows["sides"] > 0)
        made = {name: t for name, t in self.feature_map.derive(known, names, rounded=True).items() if name in route}
        # One sum per row is much cheaper than a test of every value, and a NaN or an infinity survives it.
        checks += [t.sum(tuple(range(1, t.ndim)), dtype=torch.float32).isfinite() for t in made.values()]
        rows |= made | {"usable": torch.stack(checks).all(0)}

    def _padded(self, block: Tensors, size: int) -> Iterator[tuple[Tensors, int]]:
        for start in range(0, len(block["labels"]), size):
            rows = {name: t[start : start + size].to(self.device, non_blocking=True) for name, t in block.items()}
            if missing := size - len(rows["labels"]):
                rows = {name: torch.cat([t, t.new_zeros(missing, *t.shape[1:])]) for name, t in rows.items()}
            yield rows, size - missing

    def _made_with(self, name: str) -> list[object]:
        """All that decides a signal's rows, besides the images and any earlier rounds."""
        recipe = self.feature_map.recipe
        parts = ancestry([name], self.feature_map.recipe.signals)
        extractors = []
        for role in sorted({tap.role for tap in taps([name], recipe.signals)}):
            extractors += [asdict(recipe.by_role[role]), str(self.feature_map.extractor_of(role).dtype)]
        specs = [msgspec.to_builtins(spec) for part in parts if (spec := find_signal(part, recipe.signals))]
        own = [] if Tap.of(name) else [recipe.channels, recipe.seed, specs]
        return [recipe.size, recipe.enlarging, *extractors, *own]


def default_batch_size(feature_map: FeatureMap) -> int:
    """For images: a power of two, up to a block."""
    recipe = feature_map.recipe
    side = max([recipe.size, *(spec.side for spec in recipe.extractors)])
    return _power_of_two(min(BLOCK_ROWS, _limits(feature_map.compute.device).pixels // side**2))


def _limits(device: torch.device) -> Limits:
    return GPU_LIMITS if device.type == "cuda" else CPU_LIMITS


def _power_of_two(most: int) -> int:
    return 1 << max(0, most.bit_length() - 1)


def _samples(batch: Batch) -> Tensors:
    """Its columns, without the padding."""
    columns = batch.signals | {key: getattr(batch, key) for key in ABOUT}
    return {key: column[: batch.count] for key, column in columns.items()}


def decode_images(
    stored: Sequence[bytes | None], size: int, device: torch.device, fit: str, enlarging: str = BILINEAR
) -> tuple[Tensor, list[bool]]:
    """Images [n, 3, size, size] in [0, 1], and whether each could be read. `fit` is their manifest's or release's."""
    canvas = torch.zeros(len(stored), size, size, 3, dtype=torch.uint8)
    rows = canvas.numpy()
    sides = [0] * len(stored)
    for row, pixels in enumerate(in_threads(lambda data: decode_square(data, size, fit) if data else None, stored)):
        if pixels is not None:
            side = sides[row] = len(pixels)
            rows[row, :side, :side] = pixels
    images = filled(canvas.to(device), torch.tensor(sides, dtype=torch.int32).to(device), enlarging)
    return images, [side > 0 for side in sides]
