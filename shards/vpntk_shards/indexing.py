"""`index`: a manifest for WebDataset tars that already exist."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .atomic import free_path, new_folder, write_errors
from .errors import ShardError
from .hashes import HashList, hash_person
from .images import Converted, Reading, convert
from .limits import checked_classes
from .manifest import Manifest, Shard
from .matching import FileNames
from .names import split_named_in
from .packing import ledger_path
from .persons import PersonIds, read_persons
from .report import Findings, PackReport
from .sources import Options
from .sources.tars import of_split, person_of
from .store import Store
from .tars import Sample
from .threads import ALONE, Team
from .webdatasets import COMPRESSED, Files, Labels, check_copies, is_tar_name, named_tars, scan_tar


def index(
    tars: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str],
    persons: str | Path | None = None,
    ledger: str | Path | None = None,
    grey: bool = False,
    min_readable: float = 0.5,
    split: str | None = None,
    label_column: str | None = None,
    person_column: str | None = None,
    person_ids: str | None = None,
    allow_flat: bool = False,
    team: Team = ALONE,
) -> PackReport:
    """Check existing tars and write a manifest for them. The tars stay where and as they are.

    Args:
        tars: A local folder or fsspec URL with `*.tar`, one tar, or a pattern such as `set-{000..099}.tar`. Each
            sample is an image, and a `KEY.cls` or a `KEY.json`.
        out: A new or empty local folder, which then serves as the shards. It gets mode 0700.
        classes: The class names, in the order of the indices in `KEY.cls`.
        persons: A table of keys (or file names) and persons. Where keys repeat, it gives them as `NAME.tar/KEY`.
        ledger: The ledger that releases from these shards are charged to. Only its path is recorded.
        grey: Mark the set as grey, so that it is read as one channel.
        min_readable: Refuse the set if a smaller share of its images can be read.
        split: `train`, `valid` or `test`, where the tars' names give splits. The default is `train`.
        label_column: The field of `KEY.json` that holds the label. Without it, `KEY.cls` does, or else `label`.
        person_column: The field of `KEY.json` that holds the person; with `persons`, that table's column.
        person_ids: `exact` or `loose`: whether ids such as `007` and `7` are two persons or one.
        allow_flat: Take the set even if most of its pictures show next to nothing.
        team: The processes that share the tars. Each of them makes this call.
    """
    if not classes:
        raise ShardError("Tars do not list their classes. Give the names, in index order, with --classes.")
    labels = Labels(checked_classes(classes), label_column)
    table = None if persons is None else Path(persons).expanduser()
    options = Options(split=split, persons=table, person_column=person_column, person_ids=person_ids)

    def prepare() -> tuple[Path, _Choice]:
        if table is not None and not table.is_file():
            raise ShardError(f"The table of persons {persons} is not a file. Check its path.")
        return free_path(out), _choose(tars, options)

    target, choice = team.main(prepare)
    tally = _scan(choice, labels, options, team)

    def finish() -> PackReport:
        if not tally.keys:
            raise ShardError(f"The tars in {tars} hold no samples. Each needs an image, such as KEY.jpg, and a label.")
        tally.findings.check(min_readable, allow_flat)
        hashes = tally.hashes.finish(has_persons=person_column is not None)
        if table is not None:
            owners = map(tally.ids.person, read_persons(table, FileNames(tally.names()), None, person_column))
            hashes = replace(hashes, persons=np.fromiter(map(hash_person, owners), np.uint64))
        manifest = Manifest(
            format_version=2 if label_column or choice.others else 1,
            classes=tuple(labels.classes),
            count=len(tally.keys),
            classes_declared=True,
            ledger=ledger_path(ledger),
            tars=choice.store.location,
            other_tars=tuple(choice.others),
            label_column=label_column,
            grey=grey,
            shards=tuple(tally.shards),
        )
        with write_errors(target), new_folder(target, mode=0o700) as draft:
            manifest = manifest.with_hashes(hashes, draft)
            manifest.save(draft)
        return PackReport(
            count=manifest.count,
            classes=list(manifest.classes),
            class_counts=[tally.class_counts[label] for label in range(len(manifest.classes))],
            persons=manifest.persons,
            **tally.findings.summary(manifest, choice.notes),
        )

    return team.main(finish)


class _Choice(NamedTuple):
    store: Store
    names: list[str]
    # The tars of the same folder that are left out.
    others: list[str]
    notes: list[str]


class _Seen(NamedTuple):
    label: int
    person: str
    # Without its bytes.
    image: Converted


class _Tally:
    """What the tars hold, in their order."""

    def __init__(self, location: str, person_ids: str | None) -> None:
        self.ids = PersonIds(person_ids)
        self.shards: list[Shard] = []
        self.keys: list[str] = []
        self.class_counts: Counter[int] = Counter()
        self.findings = Findings()
        self.hashes = HashList()
        self._location = location
        self._uses: Counter[str] = Counter()
        self._homes: dict[object, str] = {}

    def add(self, shard: Shard, samples: dict[str, _Seen]) -> None:
        pictures = {key: seen.image.content for key, seen in samples.items() if seen.image.fault is None}
        check_copies(self._homes, shard.name, pictures, self._location)
        self.shards.append(shard)
        for key, (label, person, image) in samples.items():
            self.findings.add(f"{shard.name}/{key}" if key in self._uses else key, image)
            self.keys.append(key)
            self._uses[key] += 1
            self.class_counts[label] += 1
            self.hashes.add(image.content, image.stored, self.ids.person(person))

    def names(self) -> list[str]:
        """Each sample's key, behind its tar's name if the key occurs in several."""
        homes = (shard.name for shard in self.shards for block in shard.blocks for _ in range(block.count))
        return [f"{home}/{key}" if self._uses[key] > 1 else key for home, key in zip(homes, self.keys, strict=True)]


def _choose(tars: str | Path, options: Options) -> _Choice:
    folder, names = named_tars(tars) or (tars, None)
    store = Store.at(folder)
    if names is None:
        names = [name for name in store.names() if is_tar_name(name)] or _in_split_folders(store)
    plain = [name for name in names if not name.endswith(COMPRESSED)]
    if names and not plain:
        raise ShardError(
            f"{store.url(names[0])} is compressed, and cannot be read in place. Give the same tars to `vpntk pack`"
            + ("." if store.is_local else ", once they are downloaded.")
        )
    if not names:
        raise ShardError(
            f"{store.location} holds no *.tar files. Give the folder of the tars. Images that are not in tars go to "
            "`vpntk pack`."
        )
    chosen, notes = of_split(plain, options, store.location)
    if compressed := [name for name in names if name.endswith(COMPRESSED)]:
        notes.append(f"Compressed tars, such as {compressed[0]!r}, are left out. `vpntk pack` reads those too.")
    folders = {name.rpartition("/")[0] for name in chosen}
    if len(folders) > 1:
        raise ShardError(f"{store.location} has that split in {min(folders)} and in {max(folders)}. Give one of them.")
    if inner := folders.pop():
        store = Store(store.url(inner))
    chosen = [name.rpartition("/")[2] for name in chosen]
    others = sorted(set(store.tar_names()).difference(chosen)) if store.is_local else []
    return _Choice(store, chosen, others, notes)


def _in_split_folders(store: Store) -> list[str]:
    folders = [name for name in store.names() if "." not in name and split_named_in(name)]
    return [f"{folder}/{name}" for folder in folders for name in Store(store.url(folder)).names() if is_tar_name(name)]


def _scan(choice: _Choice, labels: Labels, options: Options, team: Team) -> _Tally:
    """In each turn, every rank checks one tar. Only rank 0's tally is filled."""
    store = choice.store
    tally = _Tally(choice.store.location, options.person_ids)

    def scan(name: str) -> tuple[Shard, dict[str, _Seen]]:
        def look(sample: Sample, files: Files) -> _Seen:
            image = replace(convert(sample.key, sample.data, Reading()), data=b"")
            return _Seen(sample.label, person_of(sample.key, files, options, store.url(name)), image)

        return scan_tar(store, name, labels, look)

    def take_turn(names: list[str]) -> None:
        found = team.gather(team.each(lambda: scan(names[team.rank]) if team.rank < len(names) else None))

        def count() -> None:
            for shard, samples in filter(None, found):
                tally.add(shard, samples)

        team.main(count)

    with team.progress("index", len(choice.names), "tar") as progress, warnings.catch_warnings(action="ignore"):
        for start in range(0, len(choice.names), team.size):
            names = choice.names[start : start + team.size]
            take_turn(names)
            progress.update(len(names))
    return tally
