"""A folder of images, and one or several tables that label them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..classes import conditions_of, excerpt, refuse_two_spellings
from ..errors import ShardError
from ..files import Listing, unzipped
from ..matching import FileNames
from ..names import is_unknown, split_key, split_named_in
from ..persons import person_column_in, person_key, refuse_flags_as_persons
from ..tables import FILE_COLUMNS, LABEL_COLUMNS, Column, Header, Table, open_table
from . import advice
from .base import ALL_SPLITS, Options, Source, Split, read_files, split_note
from .class_folders import split_of_folders
from .labelling import Labelling


class _Cells(NamedTuple):
    """One row, as it is written."""

    line: int
    file: str
    person: str
    split: Split
    conditions: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Row:
    table: Table
    line: int
    file: str
    # The image's name in the listing, or None if it is not on disk.
    name: str | None
    # None leaves the image out.
    label: str | None
    conditions: tuple[str, ...]
    # None without such a column, and empty for an empty cell.
    person: str | None
    split: Split


class _Read(NamedTuple):
    rows: list[_Row]
    labelling: Labelling
    has_split_column: bool


def own_tables(listing: Listing, options: Options) -> list[Path]:
    """The tables that need no `--labels`.

    These are Hugging Face's `metadata.*` and, once columns are named, the only table or one for each folder.
    """
    tables = [listing.root / name for name in listing.tables()]
    tables = [path for path in tables if not (options.persons and path.resolve() == options.persons.resolve())]
    metadata = [path for path in tables if _is_metadata(path) and path.suffix.lower() != ".json"]
    if options.label_column is None and not options.by:
        # Beside class folders, a table without labels is merely stray.
        is_flat = not any("/" in name for name in listing.images)
        is_needed = is_flat and not options.unlabelled
        return [path for path in metadata if is_needed or _has_labels(path, options, is_sought=True)]
    if labelled := [path for path in metadata if _has_labels(path, options)]:
        return labelled
    # JSON is often something else, such as the statistics of a download.
    tables = [path for path in tables if path.suffix.lower() != ".json"] or tables
    if tables and tables[0].suffix.lower() == ".json" and advice.annotations_in(listing):
        return []
    if len(tables) == 1:
        return tables
    folders = {_own_folder(listing, path) for path in tables}
    return tables if len(folders - {""}) == len(tables) else metadata


def splits(listing: Listing, paths: Sequence[Path], options: Options) -> set[str]:
    rows = _read_tables(listing, paths, options).rows
    return {row.split for row in rows if row.split and row.name and row.label}


def read(listing: Listing, paths: Sequence[Path], options: Options) -> Source:
    rows, labelling, has_split_column = _read_tables(listing, paths, options)
    root = listing.root.absolute()
    excluded = set(filter(options.excludes, listing.images))
    rows = [row for row in rows if row.name not in excluded]
    listed = _by_image(rows, labelling)
    found = {row.split for row in (rows if has_split_column else listed.values())}
    if options.labels and options.split is None and not has_split_column and _is_held_out(options.labels):
        splits = _one_split(found, options.labels)
    else:
        splits = options.chosen_splits(found, options.labels or root)
    inside = {name: row for name, row in sorted(listed.items()) if row.split in splits}
    chosen = {name: row for name, row in inside.items() if row.label is not None}
    has_persons = any(row.person is not None for row in chosen.values())
    for row in chosen.values():
        if has_persons and not row.person:
            raise row.table.fault(
                row.line, f"{row.file!r} has no person. Fill it in, drop the row, or give --no-persons."
            )
    labels = [row.label or "" for row in chosen.values()]
    classes = labelling.classes(labels)
    if options.classes is None:
        refuse_two_spellings(classes, paths[0])
    without_split = sum(not row.split and row.split not in splits for row in listed.values())
    tables = {path.absolute() for path in paths}
    strays = [name for name in listing.others if root / name not in tables]
    absent = [row for row in rows if not row.name and row.split in (None, *splits)]
    _refuse_absent_classes(absent, labels, options)
    notes = split_note(splits, (row.split for row in listed.values()))
    unlisted = [name for name in listing.images if name not in listed and name not in excluded]
    if unlisted:
        notes.append(f"Images that the labels do not list: {len(unlisted):,}, such as {unlisted[0]!r}.")
    return Source(
        names=list(chosen),
        labels=labels,
        conditions=[row.conditions for row in chosen.values()] if options.by else None,
        persons=[row.person or "" for row in chosen.values()] if has_persons else None,
        images=partial(read_files, root, list(chosen)),
        root=root,
        classes=classes,
        tables=paths,
        missing=len({row.file for row in absent}),
        left_out=len(inside) - len(chosen) + without_split,
        is_partly_split=None in found - splits,
        skipped=sorted([*strays, *unlisted, *excluded]),
        notes=notes,
    )


def _refuse_absent_classes(absent: Sequence[_Row], labels: Sequence[str], options: Options) -> None:
    """A declared class is released whether or not it has images."""
    lost = set(options.classes or ()).difference(labels) if labels else ()
    for row in (row for row in absent if row.label in lost):
        raise row.table.fault(
            row.line,
            f"no image of the class {row.label!r} is on disk in a form that is read, such as {row.file!r}, so its "
            "release would be noise. Add or convert its files, or drop its rows.",
        )


def _is_metadata(table: Path) -> bool:
    return unzipped(table).stem.lower() == "metadata"


def _is_held_out(table: Path) -> bool:
    """Whether a table's name says that it is for one split other than training, as CheXpert's `valid.csv` does."""
    return split_named_in(table.stem) is not None and "train" not in table.stem.lower()


def _one_split(found: set[Split], table: Path) -> set[Split]:
    if len(named := sorted(filter(None, found))) > 1:
        raise ShardError(
            f"{table} is named for one split, and its images lie in several. "
            f"Choose --split from: {', '.join([*named, ALL_SPLITS])}."
        )
    return found


def _by_image(rows: Sequence[_Row], labelling: Labelling) -> dict[str, _Row]:
    """Each image's row. Some tables give an image a row for each of its findings."""
    ranks = [None, *labelling.classes([])]
    listed: dict[str, _Row] = {}
    for row in rows:
        if row.name is None:
            continue
        first = listed.setdefault(row.name, row)
        is_other_label = first.label != row.label
        is_other_image = (first.person, first.split, first.conditions) != (row.person, row.split, row.conditions)
        if is_other_image or (is_other_label and not labelling.lists_findings):
            fix = ", such as one with the readers' majority"
            if is_other_label and labelling.options.task is None:
                fix = " or, if each row is a finding, choose one with --task"
            raise row.table.fault(
                row.line,
                f"{row.file!r} is listed again, with other values than in line {first.line}. "
                f"Keep one row for each image{fix if is_other_label else ''}.",
            )
        if is_other_label and ranks.index(row.label) > ranks.index(first.label):
            listed[row.name] = row
    return listed


def _read_tables(listing: Listing, paths: Sequence[Path], options: Options) -> _Read:
    tables = [_read_table(listing, path, options) for path in paths]
    rows = [row for table in tables for row in table.rows]
    if rows and not any(row.name for row in rows):
        on_disk = f"such as {listing.images[0]!r}" if listing.images else "of which there are none"
        moved = " If the files were moved, --path-prefix '*' goes by their names alone." * (options.path_prefix is None)
        foreign = [] if listing.images else advice.on_foreign_files(listing.others)
        fix = " ".join(foreign) or (
            f"Check the folder and --file-column.{moved} If the names differ, as by a prefix that a tool added, "
            "write a CSV whose column file has each image's own name."
        )
        raise ShardError(
            f"{listing.root} has no image to pack: no cell of {paths[0]}, such as {rows[0].file!r}, names one of its "
            f"folders or images, {on_disk}. {fix}"
        )
    return _Read(rows, tables[0].labelling, any(table.has_split_column for table in tables))


def _read_table(listing: Listing, path: Path, options: Options) -> _Read:
    table = open_table(path)
    header = _find_header(table, options)
    labelling = None if header is None else Labelling.of(header.cells, options)
    if header is None or labelling is None:
        raise _no_header(table, options)
    _refuse_keys_of_some_rows(path, header, options)
    person_name = None
    if options.reads_persons:
        person_name = options.person_column or person_column_in(header.cells, path, labelling.flag_columns)
    person_column = _column(path, header, "person", person_name) if person_name else ()
    split_column = _column(path, header, "split", options.split_column)
    further = [_column(path, header, "by", condition.column) for condition in options.by]
    label_columns = [(name,) for name in labelling.columns]
    columns = [_file_column(options), person_column, split_column, *further, *label_columns]
    cells = []
    for line, (file, person, split, *rest) in table.records(header, *columns):
        if file:
            its_split = None if not split_column else "" if is_unknown(split) else split_key(split)
            values = tuple(rest)
            cells.append(_Cells(line, file, person, its_split, values[: len(further)], values[len(further) :]))
    labels = labelling.labels([its.labels for its in cells], path)
    if person_name and options.person_column is None:
        refuse_flags_as_persons(person_name, (its.person for its in cells), path)
    groups = _find_images(listing, table, header, cells, options)
    found = zip(cells, groups, labels, strict=True)
    rows = []
    for its, name, label in ((its, name, label) for its, names, label in found for name in names or [None]):
        try:
            conditions = conditions_of(options.by, its.conditions) if options.by and name else ()
        except ShardError as error:
            raise table.fault(its.line, str(error)) from error
        row = _Row(
            table=table,
            line=its.line,
            file=its.file,
            name=name,
            label=label,
            conditions=conditions,
            person=person_key(its.person) if person_column else None,
            split=its.split if split_column else split_of_folders((name or "").split("/")[:-1], label),
        )
        rows.append(row)
    return _Read(rows, labelling, bool(split_column))


def _find_images(
    listing: Listing, table: Table, header: Header, cells: Sequence[_Cells], options: Options
) -> list[Sequence[str | None]]:
    """A table within the source speaks first of the images in its own folder. A `metadata.*` speaks of no others."""
    own = _own_folder(listing, table.path)
    is_metadata = options.labels is None and _is_metadata(table.path)
    if is_metadata:
        names = [name.removeprefix(own) for name in listing.images if name.startswith(own)]
        excluded = {name for name in names if options.excludes(own + name)}
        files = FileNames(names, (listing.root.absolute() / own).name, excluded=excluded)
    else:
        excluded = set(filter(options.excludes, listing.images))
        files = FileNames(listing.images, listing.root.absolute().name, own, excluded)
    for line, file in table.swallowed(header, _file_column(options)):
        if files.match([file], prefix=options.path_prefix) != [None]:
            raise table.fault(line, f"the row of {file!r} lies within a quoted cell. Close the quote above it.")
    hints = [its.split or split_named_in(table.path.stem) for its in cells]
    groups = files.groups([its.file for its in cells], hints, options.path_prefix)
    return [[(own if is_metadata else "") + files.names[at] for at in group] for group in groups]


def _own_folder(listing: Listing, table: Path) -> str:
    """The folder within the source that a table lies in or, at the top, is named after. Empty if there is none."""
    root = listing.root
    folder = table.parent
    if not folder.is_relative_to(root) or ".." in folder.parts:
        root = root.resolve()
        folder = folder.resolve()
    if folder == root and not _is_metadata(table) and (folder / unzipped(table).stem).is_dir():
        folder /= unzipped(table).stem
    return f"{folder.relative_to(root).as_posix()}/" if folder != root and folder.is_relative_to(root) else ""


def _file_column(options: Options) -> Column:
    return FILE_COLUMNS if options.file_column is None else (options.file_column,)


def _find_header(table: Table, options: Options) -> Header | None:
    """The earliest line that will do, so that no row of data below it can pass for the header."""
    headers = (table.find_header(_file_column(options), *columns) for columns in Labelling.candidates(options))
    return min(filter(None, headers), key=lambda header: header.line, default=None)


def _has_labels(path: Path, options: Options, is_sought: bool = False) -> bool:
    """`is_sought` says that no flag asked for a table, so that a single row's key must not make this one count."""
    try:
        header = _find_header(open_table(path), options)
    except ShardError:
        return False
    if header and is_sought and not options.unlabelled and header.is_partial(_label_names(options)):
        raise ShardError(
            f"Only some rows of {path} have a label. To take the labels from it, give it with --labels. "
            "To take them from the folders, move it away."
        )
    return header is not None


def _label_names(options: Options) -> Column:
    return (options.task, *LABEL_COLUMNS) if options.task else LABEL_COLUMNS


def _refuse_keys_of_some_rows(path: Path, header: Header, options: Options) -> None:
    """In JSON, any row can bring in a column. It must not thereby change how the others are read."""
    header.refuse_rival_keys(_file_column(options), "--file-column")
    if options.label_column is None and not options.unlabelled:
        header.refuse_rival_keys(_label_names(options), "--label-column")
    if options.split_column is None and options.split != ALL_SPLITS and header.is_partial(("split",)):
        raise ShardError(
            f"Only some rows of {path} have a split. Declare which to pack: --split {ALL_SPLITS} takes them all, "
            "and --split-column split leaves out the rows without one."
        )


def _column(path: Path, header: Header, kind: str, given: str | None) -> Column:
    """The column that a flag names, or else that named `kind`. Empty if there is none."""
    if given is not None and not header.has((given,)):
        flag = "--by" if kind == "by" else f"--{kind}-column"
        names = excerpt([cell.strip() for cell in header.cells])
        raise ShardError(f"{path} has no column {given!r}. Give {flag} one of: {names}.")
    return (given or kind,) if header.has((given or kind,)) else ()


def _no_header(table: Table, options: Options) -> ShardError:
    """Names only the column that is absent."""
    has = f"It has: {excerpt(table.likely_header()) or 'nothing'}."
    faults = []
    if table.find_header(_file_column(options)) is None:
        faults.append(f"no column {_file_column(options)[0]!r}: give --file-column that of the files or folders")
    if not any(table.find_header(*columns) for columns in Labelling.candidates(options)) or not faults:
        wanted = options.label_column or options.task or "label"
        faults.append(f"no column {wanted!r}: give --label-column that of the labels, or A,B,… for columns of flags")
    return ShardError(
        f"{table.path} has {'; and '.join(faults)}. {has} If it has no header, or no such columns, write a CSV with "
        "the columns file and label from it."
    )
