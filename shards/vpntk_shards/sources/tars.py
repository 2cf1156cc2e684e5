"""WebDataset tars as a source for `pack`, also compressed ones, which cannot be read in place."""

import json
import re
import tarfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..classes import UNLABELLED, conditions_of
from ..errors import ShardError
from ..files import IMAGE_EXTENSIONS, Listing, has_image_extension, is_hidden
from ..limits import refuse_special_file
from ..manifest import MANIFEST
from ..names import in_order, split_named_in
from ..persons import person_column_in, person_key, refuse_flags_as_persons
from ..tables import find_column
from ..tables.grids import cell_text, flattened
from ..threads import in_threads
from ..webdatasets import (
    UNPACK,
    BoundedHeader,
    Files,
    field_of,
    image_of,
    is_tar_name,
    label_of,
    members,
    repeated_key,
    tar_errors,
)
from . import advice
from .base import ALL_SPLITS, Options, Source

_HELD_OUT = re.compile(r"(?i:(?<![a-z])(?:dev|eval|h[eo]ld[_-]?out|val|test))|Dev|Eval|Val|Test")


class Person(NamedTuple):
    """The field of a sample that names its person, and its text. Both are empty without such a field."""

    field: str = ""
    text: str = ""


class _Row(NamedTuple):
    tar: str
    key: str
    label: str
    conditions: tuple[str, ...]
    person: Person
    is_excluded: bool


def tars_in(listing: Listing) -> list[str]:
    """A folder's tars, unless it has images in folders, as it does when they are already unpacked."""
    if any("/" in name for name in listing.images):
        return []
    return [name for name in listing.others if is_tar_name(name) and not any(map(is_hidden, name.split("/")))]


def splits(names: Collection[str]) -> set[str]:
    """Beside tars whose names give a split, the others are for training."""
    named = {split_named_in(name) for name in names}
    return {split or "train" for split in named} if named != {None} else set()


def of_split(names: Sequence[str], options: Options, where: str | Path) -> tuple[list[str], list[str]]:
    """The tars of the chosen split, and a note on the others. Tars that are all of one split need no choice."""
    names = [name for name in names if not options.excludes(name)]
    if not names:
        raise ShardError(f"--exclude leaves no tar of {where}. Narrow its pattern.")
    offered = splits(names)
    split = None if len(offered) < 2 and options.split is None else options.chosen_split(offered, Path(where))
    chosen = [name for name in names if split in (None, split_named_in(name) or "train")]
    doubtful = list(filter(_HELD_OUT.search, chosen))
    if 0 < len(doubtful) < len(chosen) and split in (None, "train") and options.split != ALL_SPLITS:
        raise ShardError(
            f"Tars such as {doubtful[0]!r} may be a validation or test split. If they are, move them into a folder "
            f"named valid or test, or --exclude them. To read every tar, give --split {ALL_SPLITS}."
        )
    others = sorted(set(names).difference(chosen))
    note = f"Only the tars of the split {split!r} are read, and not {len(others):,} others"
    return chosen, [f"{note}, such as {others[0]!r}. --split chooses another."] if others else []


def read(root: Path, names: Sequence[str], options: Options) -> Source:
    if (root / MANIFEST).is_file() and any(name.startswith("shard-") for name in names):
        raise ShardError(f"{root} holds shards that are already packed. Give it to `vpntk embed` or `vpntk run`.")
    if options.labels is not None or options.task is not None:
        raise ShardError(
            f"Tars hold their own labels, in KEY.cls or in a field of KEY.json that --label-column names. "
            f"To use --labels or --task instead, {UNPACK}."
        )
    options.refuse("tars", "split_column")
    chosen, notes = of_split(names, options, root)
    for name in set(chosen).intersection(map(uncompressed, (name for name in chosen if not name.endswith(".tar")))):
        raise ShardError(f"{root} has {name} both plain and compressed, so images would count twice. Move one away.")
    listed = [row for rows in in_threads(partial(_list, root, options), chosen) for row in rows]
    if not listed:
        raise without_images(root / chosen[0])
    rows = [row for row in listed if row.label]
    names = [f"{row.tar}/{row.key}" for row in rows]
    labels = [row.label for row in rows]
    excluded = [f"{row.tar}/{row.key}" for row in listed if row.is_excluded]
    return Source(
        names=names,
        labels=labels,
        conditions=[row.conditions for row in rows] if options.by else None,
        persons=persons_of([row.person for row in rows], names, options, root),
        images=partial(_images, root, [row.tar for row in rows], [row.key for row in rows]),
        classes=in_order(labels),
        left_out=len(listed) - len(rows) - len(excluded),
        skipped=excluded,
        notes=notes,
    )


def uncompressed(name: str) -> str:
    return name.rpartition(".")[0].removesuffix(".tar") + ".tar"


def is_excluded(tar: str, key: str, files: Files, options: Options) -> bool:
    """By the sample's key, or by its image's name."""
    names = [key, *(f"{key}.{extension}" for extension in IMAGE_EXTENSIONS.intersection(files))]
    return any(options.excludes(f"{tar}/{name}") for name in names)


def person_of(files: Files, options: Options, where: str) -> Person:
    """From a field of `KEY.json`, or a file such as `KEY.patient_id`, that is named for persons or by the options."""
    if not options.reads_persons:
        return Person()
    texts = (extension for extension in files if extension != "json" and not has_image_extension(f".{extension}"))
    fields = {name.removesuffix(".txt"): files[name].decode("utf-8-sig", errors="replace") for name in texts}
    with suppress(ValueError, TypeError, RecursionError):  # Other JSON has no fields.
        fields |= flattened({**json.loads(files.get("json", "{}"))})
    names = list(fields)
    wanted = options.person_column or person_column_in(names, where)
    at = find_column(names, (wanted,)) if wanted else None
    return Person() if at is None else Person(names[at], cell_text(fields[names[at]]))


def persons_of(found: Sequence[Person], names: Sequence[str], options: Options, where: object) -> list[str] | None:
    """Each sample's `person_key`, if any has a field for it. All must then have the same field."""
    field = next((person.field for person in found if person.field), None)
    if field is None:
        return None
    if options.person_column is None:
        refuse_flags_as_persons(field, (person.text for person in found), where)
    persons = [person_key(person.text) if person.field == field else "" for person in found]
    if "" in persons:
        raise ShardError(
            f"In {where}, {names[persons.index('')]} has no person under {field!r}. Fill it in, or give --no-persons."
        )
    return persons


def without_images(path: Path) -> ShardError:
    with tar_errors(str(path)), tarfile.open(path, "r:*", tarinfo=BoundedHeader) as tar:
        names = [member.name for member in tar if member.isreg()]
    held = f"It holds files such as {names[0]!r}." if names else "It is empty."
    fix = " ".join(advice.on_foreign_files(names)) or f"{held} For DICOM, {UNPACK}."
    return ShardError(f"{path} holds no image, such as KEY.jpg. {fix}")


def _list(root: Path, options: Options, name: str) -> list[_Row]:
    where = str(root / name)
    rows: dict[str, _Row] = {}
    for key, files in _samples(root / name, with_images=()):
        if image_of(key, files, where) is None:
            continue
        if key in rows:
            raise repeated_key(repr(key), where)
        if is_excluded(name, key, files, options):
            rows[key] = _Row(name, key, "", (), Person(), is_excluded=True)
            continue
        label = UNLABELLED if options.unlabelled else label_of(key, files, options.label_column, where)
        conditions = conditions_of(options.by, [field_of(key, files, by.column, "--by", where) for by in options.by])
        rows[key] = _Row(name, key, label, conditions, person_of(files, options, where), is_excluded=False)
    return list(rows.values())


def _images(root: Path, tars: list[str], keys: list[str], rows: Sequence[int]) -> Iterator[bytes]:
    for name, its_rows in groupby(rows, tars.__getitem__):
        wanted = {keys[row] for row in its_rows}
        for key, files in _samples(root / name, with_images=wanted):
            if key in wanted and (image := image_of(key, files, str(root / name))) is not None:
                wanted.remove(key)
                yield image
            if not wanted:
                break
        else:
            raise ShardError(f"{root / name} has changed while it was packed. Run the command again.")


def _samples(path: Path, with_images: Collection[str]) -> Iterator[tuple[str, Files]]:
    """Each key with its files, in one pass. The images of other keys than those given are left empty."""
    refuse_special_file(path)
    try:
        with tar_errors(str(path)), tarfile.open(path, "r:*", tarinfo=BoundedHeader) as tar:
            for key, its_members in groupby(members(tar, str(path)), lambda member: member[0]):
                files: dict[str, bytes] = {}
                for _, extension, member in its_members:
                    if extension in files:
                        raise repeated_key(member.name, str(path))
                    is_wanted = key in with_images or not has_image_extension(member.name)
                    stream = tar.extractfile(member) if is_wanted else None
                    files[extension] = stream.read() if stream else b""
                yield key, files
    except OSError as error:
        raise ShardError(f"Cannot read {path}: {error.strerror or error}. Check its path, or restore it.") from error
