"""`index`: a manifest for WebDataset tars that already exist."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .atomic import free_path, new_folder, write_errors
from .errors import ShardError
from .files import Listing, list_folder
from .images import Converted, Reading, convert
from .intake import Intake
from .limits import check_folder_names, checked_classes
from .manifest import Manifest, Shard
from .names import split_named_in
from .packing import ledger_path
from .persons import person_named_in
from .report import PackReport
from .sources import Options, Source
from .sources.person_tables import with_persons
from .sources.tars import Person, is_excluded, of_split, person_of, persons_of, uncompressed, without_images
from .store import Store
from .tars import Sample
from .threads import ALONE, Team
from .webdatasets import COMPRESSED, Files, Labels, is_tar_name, named_tars, scan_tar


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
    no_persons: bool = False,
    person_pattern: str | None = None,
    id_scope: str | None = None,
    exclude: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    copies_as_one: bool = False,
    fit: str = "auto",
    team: Team = ALONE,
) -> PackReport:
    """Check existing tars and write a manifest for them. The tars stay where and as they are.

    The keywords are the flags of `vpntk index`, which `docs/reference/shards.md` describes. The processes of the
    `team` share the tars, and each of them makes this call.
    """
    if not classes:
        raise ShardError("Tars do not list their classes. Give the names, in index order, with --classes.")
    options = Options.of(locals())
    reading = Reading(grey=grey, fit=fit)
    labels = Labels(checked_classes(classes), label_column)
    check_folder_names(labels.classes)

    def prepare() -> tuple[Path, _Choice]:
        if options.persons is not None and not options.persons.is_file():
            raise ShardError(f"The table of persons {persons} is not a file. Check its path.")
        return free_path(out), _choose(tars, options)

    target, choice = team.main(prepare)
    scanned = _scan(choice, labels, options, team)

    def finish() -> PackReport:
        samples = [seen for _, its in scanned for seen in its if not seen.is_excluded]
        source = _source(scanned, samples, choice, labels, options)
        intake = Intake(source, options)
        for seen in samples:
            intake.add(seen.image)
        rows = intake.finish(min_readable, allow_flat)
        shards, passed_over = _only(scanned, {(samples[row].tar, samples[row].key) for row in rows.tolist()})
        manifest = Manifest(
            classes=tuple(labels.classes),
            count=len(rows),
            classes_declared=True,
            id_scope=id_scope,
            ledger=ledger_path(ledger),
            tars=choice.store.location,
            other_tars=tuple(choice.others),
            passed_over=passed_over,
            label_column=label_column,
            grey=reading.grey,
            fit=reading.fit,
            most_copies=intake.most_copies(rows),
            copies_declared=options.keeps("copies"),
            shards=shards,
        )
        with write_errors(target), new_folder(target, mode=0o700) as draft:
            manifest.with_hashes(intake.hashes(rows), draft).save(draft)
        return intake.report(rows, grey)

    return team.main(finish)


class _Choice(NamedTuple):
    store: Store
    names: list[str]
    # The tars of the same folder that are left out.
    others: list[str]
    notes: list[str]


class _Seen(NamedTuple):
    tar: str
    key: str
    label: int
    person: Person
    is_excluded: bool
    # Without its bytes.
    image: Converted


_Scanned = list[tuple[Shard, list[_Seen]]]


def _source(scanned: _Scanned, samples: list[_Seen], choice: _Choice, labels: Labels, options: Options) -> Source:
    """A sample is named by its key, behind its tar's name if the key occurs in several."""
    store = choice.store
    if not samples:
        if store.is_local and not any(its for _, its in scanned):
            raise without_images(Path(store.url(choice.names[0])))
        raise ShardError(f"The tars in {store.location} hold no samples, or only excluded ones. Check the path.")
    uses = Counter(seen.key for seen in samples)
    names = [
        f"{seen.tar}/{seen.key}" if uses[seen.key] > 1 or person_named_in(seen.tar) else seen.key for seen in samples
    ]
    source = Source(
        names=names,
        labels=[labels.classes[seen.label] for seen in samples],
        persons=persons_of([seen.person for seen in samples], names, options, store.location),
        images=lambda rows: (),
        classes=list(labels.classes),
        skipped=[f"{seen.tar}/{seen.key}" for _, its in scanned for seen in its if seen.is_excluded],
        notes=choice.notes,
    )
    folder = Path(store.location)
    return with_persons(source, list_folder(folder) if store.is_local else Listing(folder, [], []), options)


def _only(scanned: _Scanned, kept: set[tuple[str, str]]) -> tuple[tuple[Shard, ...], dict[str, frozenset[str]]]:
    """The tars, whose blocks count only these samples, and the keys of the others."""
    shards = []
    passed_over = {}
    for shard, samples in scanned:
        is_kept = ((shard.name, seen.key) in kept for seen in samples)
        blocks = tuple(replace(block, count=sum(islice(is_kept, block.count))) for block in shard.blocks)
        shards.append(replace(shard, blocks=blocks))
        if others := frozenset(seen.key for seen in samples if (shard.name, seen.key) not in kept):
            passed_over[shard.name] = others
    return tuple(shards), passed_over


def _choose(tars: str | Path, options: Options) -> _Choice:
    folder, names = named_tars(tars) or (tars, None)
    store = Store.at(folder)
    if names is None:
        names = [name for name in store.names() if is_tar_name(name)] or _in_split_folders(store)
    if not names:
        raise ShardError(
            f"{store.location} holds no *.tar files. Give the folder of the tars. Images that are not in tars go to "
            "`vpntk pack`."
        )
    listed = set(names)
    names = [name for name in names if not name.endswith(COMPRESSED) or uncompressed(name) not in listed]
    chosen, notes = of_split(names, options, store.location)
    for name in (name for name in chosen if name.endswith(COMPRESSED)):
        raise ShardError(
            f"{store.url(name)} is compressed, and cannot be read in place. Give the same tars to `vpntk pack`"
            + ("." if store.is_local else ", once they are downloaded.")
        )
    folders = {name.rpartition("/")[0] for name in chosen}
    if len(folders) > len(set(map(split_named_in, folders))):
        raise ShardError(f"{store.location} has one split in two folders ({', '.join(sorted(folders))}). Give one.")
    if len(folders) == 1 and (inner := folders.pop()):
        store = Store(store.url(inner))
        chosen = [name.rpartition("/")[2] for name in chosen]
    others = sorted(set(store.tar_names()).difference(chosen)) if store.is_local else []
    return _Choice(store, chosen, others, notes)


def _in_split_folders(store: Store) -> list[str]:
    folders = [name for name in store.names() if "." not in name and split_named_in(name)]
    return [f"{folder}/{name}" for folder in folders for name in Store(store.url(folder)).names() if is_tar_name(name)]


def _scan(choice: _Choice, labels: Labels, options: Options, team: Team) -> _Scanned:
    """In each turn, every rank checks one tar. Only rank 0 keeps what they find."""
    store = choice.store
    scanned: _Scanned = []

    def scan(name: str) -> tuple[Shard, list[_Seen]]:
        def look(sample: Sample, files: Files) -> _Seen:
            if is_excluded(name, sample.key, files, options):
                return _Seen(name, sample.key, sample.label, Person(), True, Converted())
            image = replace(convert(sample.key, sample.data, Reading()), data=b"")
            return _Seen(name, sample.key, sample.label, person_of(files, options, store.url(name)), False, image)

        shard, found = scan_tar(store, name, labels, look)
        return shard, list(found.values())

    def take_turn(names: list[str]) -> None:
        found = team.gather(team.each(lambda: scan(names[team.rank]) if team.rank < len(names) else None))
        if team.rank == 0:
            scanned.extend(filter(None, found))

    with team.progress("index", len(choice.names), "tar") as progress, warnings.catch_warnings(action="ignore"):
        for start in range(0, len(choice.names), team.size):
            names = choice.names[start : start + team.size]
            take_turn(names)
            progress.update(len(names))
    return scanned
