"""Which signals each round keeps for those after it, and how much of the disk they may take.

The disk holds the signals that the first round computes, until the last round that depends on each. A signal that
adapts can be computed from those, so it is written only where memory is full, and only once no other is left to be
deleted. The release comes first: rows are never written into the space that it needs, and are deleted if that is gone.
"""

import logging
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.releasing.private_pass import own_blocks
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.row_cache import FOLDER_PREFIX, LEAST_RESERVE, Place, row_bytes
from vpntk_dist.engine.releasing.scratch import delete_until, free_bytes, make_private
from vpntk_dist.engine.signals import ancestry, load_signal, taps

logger = logging.getLogger("vpntk")
#: A release's float64 sums lie on disk three times at most: as saved rounds, as a draft, and as the release.
_COPIES = 3


class Keeper:
    """Sets up a reader's cache for one round after another."""

    def __init__(
        self,
        reader: Reader,
        ranks: Ranks,
        folder: Path,
        charge: str = "",
        lasting: str | Path | None = None,
        durable: bool = True,
    ) -> None:
        """`folder` lasts as long as the job, and `lasting` is `--cache`. A `durable` job can be resumed."""
        self._reader = reader
        self._folder = folder
        self._charge = charge
        self._lasting = lasting
        self._durable = durable
        self._kept: tuple[Collection[str], ...] = ()
        own_blocks(reader, ranks)
        reader.cache.reserve = release_bytes(reader.feature_map) + LEAST_RESERVE

    def prepare(self, round: int) -> None:
        feature_map = self._reader.feature_map
        before = feature_map.needed_after(round - 1) if round else []
        after = feature_map.needed_after(round)
        written = _written(feature_map, round)
        costly = [] if self._lasting is None else _costly(feature_map, round)
        if self._kept == (before, after, written, costly):
            return
        self._kept = (before, after, written, costly)
        make_private(self._folder)
        cache = self._reader.cache
        cache.places = {name: self._place(name, name in written) for name in {*before, *after, *written} - {*costly}}
        if self._lasting is not None:
            self._reader.keep(costly, Path(self._lasting))
        still_held = before if self._durable else [*before, *written]
        cache.hold({name: feature_map.samples[name] for name in after}, still_held)
        self._delete_the_rest()

    def finish(self) -> None:
        self._reader.cache.places = {}
        self._reader.cache.hold({})
        self._delete_the_rest()

    def make_room(self) -> None:
        make_room([self._folder], self._lasting, self._reader.feature_map)

    def give_way(self) -> None:
        """For a disk that refuses a write although it shows free space, as under a quota: no more rows lie on it."""
        cache = self._reader.cache
        cache.stop_writing()
        for folder in {*_row_folders(self._folder), *(place.folder for place in cache.places.values())}:
            shutil.rmtree(folder, ignore_errors=True)

    def _place(self, name: str, is_written: bool) -> Place:
        if self._reader.feature_map.ready_from(name):
            return Place(self._reader.folder_of(name, self._folder, self._charge), spills=is_written, durable=False)
        return Place(self._reader.folder_of(name, self._folder), durable=self._durable)

    def _delete_the_rest(self) -> None:
        """The job's rows that no round will read, those of an earlier version included."""
        in_use = {place.folder for place in self._reader.cache.places.values()}
        for folder in set(_row_folders(self._folder)) - in_use:
            shutil.rmtree(folder, ignore_errors=True)


def release_bytes(feature_map: FeatureMap) -> int:
    """The disk space without which a release cannot be finished."""
    return _COPIES * 8 * feature_map.numbers(feature_map.recipe.views)


def scratch_bytes(feature_map: FeatureMap) -> int:
    """For each image, the most that the cached rows take on disk in any round."""
    sizes = {name: row_bytes(sample) for name, sample in feature_map.samples.items()}
    return max(sum(sizes[name] for name in _written(feature_map, round)) for round in feature_map.recipe.rounds)


def count_scratch(reader: Reader, folder: Path) -> None:
    """Say, before the charge, if the rows do not fit. The release goes on without them, more slowly."""
    needed = scratch_bytes(reader.feature_map) * reader.shards.manifest.count
    written = sum(file.stat().st_size for rows in _row_folders(folder) for file in rows.iterdir())
    room = max(0, free_bytes(folder) - release_bytes(reader.feature_map) - LEAST_RESERVE) + written
    if needed > room:
        logger.warning(
            "Private: the features take up to %s MB of scratch space, and the disk of %s has room for %s MB. Images "
            "that fit neither there nor in memory are read again in later rounds, which is slow. To avoid that, stop "
            "now and free some space.",
            *(f"{needed / 1e6:,.1f}", folder, f"{room / 1e6:,.1f}"),
        )


def make_room(jobs: Iterable[Path], lasting: str | Path | None, feature_map: FeatureMap) -> None:
    """Where a disk lacks the space that a release needs, delete cached rows: the jobs' first, then `--cache`'s."""
    needed = release_bytes(feature_map) + LEAST_RESERVE // 2
    for home in [*jobs, *([] if lasting is None else [Path(lasting)])]:
        if (missing := needed - free_bytes(home)) > 0:
            delete_until(_row_folders(home), missing)


def _row_folders(home: Path) -> list[Path]:
    """Only those that vpntk named. Earlier versions put some a level further down."""
    name = FOLDER_PREFIX + "[0-9a-f]" * 32
    return [*home.glob(name), *home.glob(f"{'[0-9a-f]' * 32}/{name}")]


def _sources(feature_map: FeatureMap, round: int) -> list[str]:
    """The first round's signals that this round and the later ones depend on."""
    later = signal_names(view for view in feature_map.recipe.views if view.round >= max(1, round))
    return feature_map.nearest(later, 0)


def _written(feature_map: FeatureMap, round: int) -> list[str]:
    sources = _sources(feature_map, round)
    is_final = sources == _sources(feature_map, feature_map.recipe.rounds[-1])
    return sorted({*sources, *feature_map.needed_after(round)}) if is_final else sources


def _costly(feature_map: FeatureMap, round: int) -> list[str]:
    """What `--cache` keeps of the signals that this round and the later ones depend on."""
    declared = feature_map.recipe.signals
    names = signal_names(view for view in feature_map.recipe.views if view.round >= round)
    costly = {spec.name for spec in declared if load_signal(spec.kind).costly}
    costly |= {tap.signal for tap in taps(names, declared) if tap.output == POOLED}
    return [name for name in ancestry(names, declared) if name in costly and not feature_map.ready_from(name)]
