"""The kinds of source that `pack` reads, and the steps that all of them share.

One rule holds throughout: how a row is read depends on that row and on the options alone. Other rows are only looked
at to refuse a source, or to write a note.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..classes import UNKNOWN, UNLABELLED, class_indices, joint_classes
from ..errors import ShardError
from ..files import SYNTHETIC_FOLDERS, Listing, list_folder
from ..limits import check_folder_names, checked_classes, refuse_special_file
from ..webdatasets import named_tars
from . import advice, celeba, class_folders, label_table, npz, parquet, tars
from .base import KEEP_ALL, NothingToPackError, Options, Source
from .celeba import is_celeba
from .person_tables import with_persons

__all__ = ["KEEP_ALL", "Options", "Source", "declares_classes", "is_celeba", "kind_of", "open_source", "splits"]

Kind = Literal["celeba", "parquet", "tars", "table", "folders"]


def open_source(source: str | Path, options: Options) -> Source:
    """The images to pack, each once. Every label is the name of one of the source's classes."""
    if "://" in str(source):
        raise ShardError(f"The source {source} is a URL. Download it first. Only shards can be read remotely.")
    path = Path(source).expanduser()
    if path.is_dir():
        kind, listing = kind_of(path, options)
        found = _open_folder(kind, listing, options)
    else:
        listing = Listing(path, [], [])
        found = _open_file(path, options)
    unread = [name for name in found.skipped if not options.excludes(name)]
    if not found.tables or found.missing:
        advice.refuse_unread_photographs(unread, listing.images or found.names)
    found.notes += advice.on_foreign_files(unread) + advice.on_unknown_files(unread, len(found.names))
    if options.exclude:
        found.skipped += filter(options.excludes, found.names)
        found = found.only([row for row, name in enumerate(found.names) if not options.excludes(name)])
    if found.conditions is not None:
        found = _with_unknown_values(found, options)
    if not found.names:
        counts = {"are not on disk": found.missing, "have no class": found.left_out, "are skipped": len(found.skipped)}
        causes = " and ".join(f"{count:,} {why}" for why, count in counts.items() if count) or "it lists none"
        raise NothingToPackError(f"{source} has no image to pack: {causes}. Check the path, the labels and the split.")
    found = with_persons(found, listing, options)
    if found.root is not None and not options.keep_links:
        found = _without_links(found, found.root.resolve())
    found = _with_final_classes(found, options)
    check_folder_names(found.classes)
    found.notes += advice.on_classes(found.classes, found.labels, options)
    return found


def declares_classes(keywords: Mapping[str, Any]) -> bool:
    """Whether these keywords of `pack` give every class's name, so that none comes from the private data."""
    return Options.of(keywords).declares_classes


def splits(source: str | Path) -> set[str]:
    """Which of `train`, `valid` and `test` a source offers without further options. Empty if it has no splits."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return npz.splits(path) if path.is_file() and path.suffix.lower() == ".npz" else set()
    options = Options()
    kind, listing = kind_of(path, options)
    if kind == "celeba":
        return celeba.splits(path)
    if kind == "parquet":
        return set(filter(None, parquet.files_by_split(listing)))
    if kind == "tars":
        return tars.splits(tars.tars_in(listing))
    if kind == "table":
        return label_table.splits(listing, label_table.own_tables(listing, options), options)
    return class_folders.splits(listing)


def kind_of(folder: Path, options: Options) -> tuple[Kind, Listing]:
    """The kind of a folder, and its listing if that was needed to tell."""
    has_columns = options.file_column is not None or options.label_column is not None
    if is_celeba(folder) and options.label_column is None and (options.labels is None or options.task is not None):
        return "celeba", Listing(folder, [], sorted(path.name for path in folder.iterdir()))
    listing = list_folder(folder)
    listing.others[:] = [name for name in listing.others if not options.excludes(name)]
    # A synthetic set's table is for Hugging Face, and holds joint classes in parts.
    if options.labels is None and not has_columns and SYNTHETIC_FOLDERS in listing.others:
        return "folders", listing
    names_a_table = options.labels is not None and options.labels.is_file()
    if not names_a_table and parquet.files_by_split(listing):
        return "parquet", listing
    # Images beside the tars are the source if a table lists them.
    if tars.tars_in(listing) and not (listing.images and (options.labels or label_table.own_tables(listing, options))):
        return "tars", listing
    if options.labels is None:
        return "table" if label_table.own_tables(listing, options) else "folders", listing
    # CelebA's attribute file has no name for its first column.
    if options.task is not None and not has_columns and celeba.is_attribute_file(options.labels, options.task):
        return "celeba", listing
    return "table", listing


def _open_file(path: Path, options: Options) -> Source:
    refuse_special_file(path)
    suffix = path.suffix.lower()
    if named := named_tars(path):
        return tars.read(Path(named[0]), named[1], options)
    if not path.exists():
        raise ShardError(f"The source {path} does not exist. Check its path.")
    if suffix == ".npz":
        return npz.read(path, options)
    if suffix == ".parquet":
        return parquet.read_file(path, options)
    fix = "".join(advice.on_foreign_files([path.name])) or "Give the folder of the images, and any table with --labels."
    raise ShardError(f"The source {path} is not a folder, a tar, a .parquet or an .npz file. {fix}")


def _open_folder(kind: Kind, listing: Listing, options: Options) -> Source:
    path = listing.root
    if kind == "parquet":
        return parquet.read_folder(listing, options)
    if kind == "tars":
        return tars.read(path, tars.tars_in(listing), options)
    if kind == "table":
        tables = [options.labels] if options.labels else label_table.own_tables(listing, options)
        return label_table.read(listing, tables, options)
    if kind == "celeba":
        return celeba.read(path, options)
    return class_folders.read(listing, options)


def _with_unknown_values(source: Source, options: Options) -> Source:
    """An empty cell under `--by` is the value `unknown`. Declared values must list that, since it makes classes."""
    rows = source.conditions or []
    if options.drop_unknown:
        known = [row for row, values in enumerate(rows) if all(values)]
        return replace(source.only(known), left_out=source.left_out + len(rows) - len(known))
    for at, condition in enumerate(options.by):
        empty = [name for name, values in zip(source.names, rows, strict=True) if not values[at]]
        if empty and condition.values:
            raise ShardError(
                f"The column {condition.column!r} is empty for {len(empty):,} of the images, such as {empty[0]!r}. End "
                f"its list in --by with ,{UNKNOWN} to give them classes of their own, or give --drop-unknown."
            )
    return replace(source, conditions=[tuple(value or UNKNOWN for value in values) for values in rows])


def _with_final_classes(source: Source, options: Options) -> Source:
    classes = options.classes or checked_classes([UNLABELLED] if options.unlabelled else source.classes)
    labels = [classes[index] for index in class_indices(source.labels, classes)]
    if source.conditions is None:
        return replace(source, classes=list(classes), labels=labels)
    joint = joint_classes(classes, options.by, source.conditions)
    labels = [joint[label, *values] for label, values in zip(labels, source.conditions, strict=True)]
    return replace(source, classes=list(checked_classes(list(joint.values()))), labels=labels)


def _without_links(source: Source, root: Path) -> Source:
    """Keep one path to each file: the first that passes through no symbolic link, or else the first."""
    names = source.names
    files = [_identity(f"{root}/{name}") for name in names]
    chosen: dict[object, int] = {}
    for row, file in enumerate(files):
        first = chosen.setdefault(file, row)
        if first != row and _is_direct(root / names[row]) and not _is_direct(root / names[first]):
            chosen[file] = row
    if len(chosen) == len(names):
        return source
    kept = source.only(sorted(chosen.values()))
    links = [(row, chosen[file]) for row, file in enumerate(files) if chosen[file] != row]
    kept.linked = [names[row] for row, _ in links]
    folders = {folder for name in kept.linked for folder in Path(name).parents}
    # A link to a class folder is no further class.
    aliases = {folder.name for folder in folders if (root / folder).is_symlink()}.difference(kept.labels)
    kept.classes = [name for name in source.classes if name not in aliases]
    columns = [column for column in (source.labels, source.conditions, source.persons) if column]
    for row, first in links:
        if source.labels[row] not in aliases and any(column[row] != column[first] for column in columns):
            raise ShardError(
                f"{names[first]!r} and {names[row]!r} are links to one file, in two classes or under two persons. "
                "Correct the wrong one, or leave it out with --exclude."
            )
    return kept


def _identity(path: str) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each image would cost more than the call)
    except OSError:
        return path
    # Some network file systems number no inodes.
    return status.st_dev << 64 | status.st_ino if status.st_ino else os.path.realpath(path)


def _is_direct(path: Path) -> bool:
    return path.resolve() == path
