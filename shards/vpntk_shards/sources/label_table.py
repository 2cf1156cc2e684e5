"""A folder of images, and one or several tables that label them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..classes import excerpt
from ..errors import ShardError
from ..files import TABLE_EXTENSIONS, Listing, is_hidden
from ..matching import FileNames
from ..names import SPLIT_NAMES, is_unknown, split_key, split_named_in
from ..persons import person_key
from ..tables import FILE_COLUMNS, PERSON_COLUMNS, Column, Header, Table, find_column, open_table
from .base import Options, Source, read_files, split_note
from .labelling import Labelling, refuse_two_spellings


@dataclass(frozen=True, slots=True)
class _Row:
    table: Table
    line: int
    file: str
    # The image's name in the listing, or None if it is not on disk.
    name: str | None
    label: str | None
    # None without such a column, and empty for an empty cell.
    person: str | None
    split: str | None


def own_tables(listing: Listing, options: Options) -> list[Path]:
    """The tables that need no `--labels`: Hugging Face's `metadata.*`, or the only one if columns are named."""
    tables = [listing.root / name for name in listing.others if name.lower().endswith(TABLE_EXTENSIONS)]
    tables = [path for path in tables if not is_hidden(path.name)]
    tables = [path for path in tables if not (options.persons and path.resolve() == options.persons.resolve())]
    metadata = [path for path in tables if path.stem.lower() == "metadata"]
    if options.label_column is not None:
        return [path for path in metadata if has_labels(path, options)] or (tables if len(tables) == 1 else metadata)
    # Beside class folders, a table without labels is merely stray.
    is_flat = not any("/" in name for name in listing.images)
    return [path for path in metadata if is_flat or has_labels(path, options)]


def has_labels(path: Path, options: Options) -> bool:
    try:
        return _find_header(open_table(path), options) is not None
    except ShardError:
        return False


def splits(listing: Listing, paths: Sequence[Path], options: Options) -> set[str]:
    rows, _, _ = _read_tables(listing, paths, options)
    return {split for row, split in zip(rows, _splits(rows), strict=True) if split and row.name and row.label}


def read(listing: Listing, paths: Sequence[Path], options: Options) -> Source:
    rows, labelling, notes = _read_tables(listing, paths, options)
    of_row, root = _splits(rows), listing.root.absolute()
    offered = set(filter(None, of_row))
    # A table of its own for one split, such as CheXpert's valid.csv, needs no --split.
    is_one = len(offered) == 1 and options.split is None and options.labels and all(row.split is None for row in rows)
    split = min(offered) if is_one else options.chosen_split(offered, paths[0] if options.labels else root)
    listed = _by_image(rows, of_row, labelling)
    inside = {name: row for name, (row, its) in sorted(listed.items()) if split is None or its == split}
    chosen = {name: row for name, row in inside.items() if row.label is not None}
    has_persons = any(row.person is not None for row in chosen.values())
    for row in chosen.values():
        if has_persons and not row.person:
            raise row.table.fault(row.line, f"{row.file!r} has no person. Fill it in, or drop the row.")
    labels = [row.label or "" for row in chosen.values()]
    classes = labelling.classes(labels)
    if options.classes is None:
        refuse_two_spellings(classes, paths[0])
    without_split = sum(not its for _, its in listed.values()) if split else 0
    tables = {path.absolute() for path in paths}
    strays = [name for name in listing.others if root / name not in tables]
    unlisted = [name for name in listing.images if name not in listed]
    notes += [f"Images that the labels do not list: {len(unlisted):,}, such as {unlisted[0]!r}."] if unlisted else []
    return Source(
        names=list(chosen),
        labels=labels,
        persons=[row.person or "" for row in chosen.values()] if has_persons else None,
        images=partial(read_files, root, list(chosen)),
        root=root,
        classes=classes,
        missing=len({row.file for row, its in zip(rows, of_row, strict=True) if not row.name and its in (None, split)}),
        left_out=len(inside) - len(chosen) + without_split,
        skipped=sorted(strays + unlisted),
        notes=split_note(split, (its for _, its in listed.values())) + notes,
    )


def _by_image(
    rows: Sequence[_Row], splits: Sequence[str | None], labelling: Labelling
) -> dict[str, tuple[_Row, str | None]]:
    """Each image's row and split. Some tables give an image a row for each of its findings."""
    ranks = [None, *labelling.classes([])]
    listed: dict[str, tuple[_Row, str | None]] = {}
    for row, split in zip(rows, splits, strict=True):
        if row.name is None:
            continue
        first, its = listed.setdefault(row.name, (row, split))
        if (first.person, its) != (row.person, split) or (first.label != row.label and not labelling.lists_findings):
            raise row.table.fault(
                row.line,
                f"{row.file!r} is listed again, with other values than in line {first.line}. Keep one row for each "
                "image or, if each row is a finding, choose one with --task.",
            )
        if first.label != row.label and ranks.index(row.label) > ranks.index(first.label):
            listed[row.name] = row, split
    return listed


def _splits(rows: Sequence[_Row]) -> list[str | None]:
    """Each row's split: from its column, or else from its image's folders, if all images lie in such folders."""
    if any(row.split is not None for row in rows):
        return [row.split or "" for row in rows]
    found = [_folder_split(row) for row in rows]
    return found if all(split for row, split in zip(rows, found, strict=True) if row.name) else [None] * len(rows)


def _folder_split(row: _Row) -> str | None:
    """A folder named like the image's class is no split."""
    folders = (row.name or "").lower().split("/")[:-1]
    named = [SPLIT_NAMES[folder] for folder in folders if folder in SPLIT_NAMES and folder != (row.label or "").lower()]
    return named[0] if named else None


def _read_tables(listing: Listing, paths: Sequence[Path], options: Options) -> tuple[list[_Row], Labelling, list[str]]:
    rows: list[_Row] = []
    notes: list[str] = []
    for path in paths:
        table = open_table(path)
        header = _find_header(table, options)
        labelling = None if header is None else Labelling.of(header.cells, options)
        if header is None or labelling is None:
            raise _no_header(table, options)
        person, split = _optional_columns(table, header, options)
        columns = [_file_column(options), person, split, *((name,) for name in labelling.columns)]
        records = [(line, cells) for line, cells in table.records(header, *columns) if cells[0]]
        labels = labelling.labels([tuple(cells[3:]) for _, cells in records], path)
        its_splits = [None if not split else "" if is_unknown(c[2]) else split_key(c[2]) for _, c in records]
        hints = [its or split_named_in(path.stem) for its in its_splits]
        names = _find_images(listing, path, [cells[0] for _, cells in records], hints, options)
        for (line, cells), name, label, its in zip(records, names, labels, its_splits, strict=True):
            rows.append(_Row(table, line, cells[0], name, label, person_key(cells[1]) if person else None, its))
        likely = None if person or options.persons or options.no_persons else _likely_person(header)
        notes += [
            f"The column {likely!r} seems to name persons. To protect them, give it with --person-column."
        ] * bool(likely)
    assert labelling is not None
    if rows and not any(row.name for row in rows):
        on_disk = f"such as {listing.images[0]!r}" if listing.images else "of which there are none"
        raise ShardError(
            f"{listing.root} has no image to pack: no cell of {paths[0]}, such as {rows[0].file!r}, names one of its "
            f"images, {on_disk}. Check the folder and --file-column."
        )
    return rows, labelling, list(dict.fromkeys(notes))


def _find_images(
    listing: Listing, path: Path, cells: list[str], splits: list[str | None], options: Options
) -> list[str | None]:
    """A table within the source speaks first of the images in its own folder. A `metadata.*` speaks of no others."""
    root, folder = listing.root.resolve(), path.parent.resolve()
    if options.labels is None:
        root, folder = listing.root, path.parent
    scopes = [""]
    if folder != root and folder.is_relative_to(root):
        own = f"{folder.relative_to(root).as_posix()}/"
        scopes = [own] if options.labels is None and path.stem.lower() == "metadata" else [own, ""]
    attempts = []
    for prefix in scopes:
        names = [name.removeprefix(prefix) for name in listing.images if name.startswith(prefix)]
        files = FileNames(names)
        found = files.match(cells, splits, (root.absolute() / prefix).name)
        if prefix == scopes[-1] and not any(at is not None for at in found):
            found = files.match_bare(cells)
        attempts.append([None if at is None else prefix + names[at] for at in found])
        if all(attempts[-1]):
            break
    return min(attempts, key=lambda names: names.count(None))


def _file_column(options: Options) -> Column:
    return FILE_COLUMNS if options.file_column is None else (options.file_column,)


def _find_header(table: Table, options: Options) -> Header | None:
    headers = (table.find_header(_file_column(options), *columns) for columns in Labelling.candidates(options))
    return next(filter(None, headers), None)


def _optional_columns(table: Table, header: Header, options: Options) -> tuple[Column, Column]:
    """The columns of persons and of splits. Each is empty if there is none."""
    columns: list[Column] = []
    for flag, given in (("person", options.person_column), ("split", options.split_column)):
        is_wanted = flag == "split" or (options.persons is None and not options.no_persons)
        if is_wanted and given is not None and not header.has((given,)):
            names = excerpt([cell.strip() for cell in header.cells])
            raise ShardError(f"{table.path} has no column {given!r}. Give --{flag}-column one of: {names}.")
        columns.append((given or flag,) if is_wanted and header.has((given or flag,)) else ())
    return columns[0], columns[1]


def _likely_person(header: Header) -> str | None:
    for cell in header.cells:
        if find_column([cell], (*PERSON_COLUMNS, "patientid", "subject", "subject_id", "mrn")) is not None:
            return cell.strip()
    return None


def _no_header(table: Table, options: Options) -> ShardError:
    wanted = f"{_file_column(options)[0]!r} and {options.label_column or 'label'!r}"
    return ShardError(
        f"{table.path} has no header with the columns {wanted}. It has: {excerpt(table.likely_header()) or 'nothing'}. "
        "Name the right ones with --file-column and --label-column, and any of persons or splits with "
        "--person-column and --split-column."
    )
