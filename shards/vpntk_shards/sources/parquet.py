"""Parquet files as Hugging Face writes them: a column of images, or of their paths, beside columns of labels."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ..classes import UNLABELLED, conditions_of, excerpt
from ..errors import ShardError
from ..files import Listing, list_folder, read_image_file
from ..limits import refuse_special_file
from ..matching import FileNames
from ..names import in_order, split_key, split_named_in
from ..persons import person_column_in, person_key, refuse_flags_as_persons
from ..tables import find_column
from ..tables.grids import cell_text
from .base import ALL_SPLITS, Options, Source, Split, split_note
from .derived import names_masks
from .labelling import Labelling, Task, flag, is_named_task


class _Row(NamedTuple):
    name: str
    label: str | None
    conditions: tuple[str, ...]
    person: str | None
    split: Split


def files_by_split(listing: Listing) -> dict[Split, list[Path]]:
    """A folder's Parquet files that hold images, by the split that their path names."""
    files: dict[Split, list[Path]] = {}
    for name in listing.others:
        if name.lower().endswith(".parquet") and "/." not in f"/{name}":
            with _open(listing.root / name) as file:
                if _image_columns(file):
                    files.setdefault(split_named_in(name), []).append(listing.root / name)
    return files


def read_folder(listing: Listing, options: Options) -> Source:
    root = listing.root
    files = files_by_split(listing)
    # Hugging Face names any lone table `train`, even one with a column of splits.
    by_column = len(files) == 1 and _has_splits(next(iter(files.values()))[0], options)
    if by_column:
        chosen = set(files)
    elif None in files and len(files) > 1 and options.split is None:
        raise ShardError(
            f"{files[None][0]} is named for no split, and other files are. Declare which to pack: "
            f"--split {ALL_SPLITS} takes them all, and --split train only that split."
        )
    else:
        chosen = options.chosen_splits(files.keys(), root)
    for split in chosen & files.keys():
        if len(folders := sorted({path.parent for path in files[split]})) > 1:
            raise ShardError(f"{folders[0]} and {folders[1]} may be two versions of the same images. Pack one of them.")
    source = _read([path for split in files if split in chosen for path in files[split]], root, options, by_column)
    source.tables = [path for its in files.values() for path in its]
    if None not in chosen:
        source.skipped = [str(path.relative_to(root)) for path in files.get(None, [])]
    return source


def read_file(path: Path, options: Options) -> Source:
    by_column = _has_splits(path, options)
    if not by_column:
        options.chosen_split((), path)
    return _read([path], path.parent, options, by_column)


def _read(paths: list[Path], folder: Path, options: Options, by_column: bool) -> Source:
    if options.labels is not None:
        options.refuse("Parquet with --labels", "label_column")
        options = replace(options, label_column=str(options.labels))
    rows: list[_Row] = []
    classes: list[str] = []
    for path in paths:
        with _open(path) as file:
            labels, its_classes = _labels(file, path, options)
            rows += _rows(file, path, labels, options, by_column)
            classes += its_classes
    if len({row.person is None for row in rows}) > 1:
        raise ShardError(f"Only some Parquet files in {paths[0].parent} have a column of persons. Add it to all.")
    splits = options.chosen_splits({row.split for row in rows}, paths[0]) if by_column else {None}
    inside = [at for at, row in enumerate(rows) if row.split in splits]
    places = [at for at in inside if rows[at].label is not None]
    kept = [rows[at] for at in places]
    names = [row.label or "" for row in kept]
    return Source(
        names=[row.name for row in kept],
        labels=names,
        conditions=[row.conditions for row in kept] if options.by else None,
        persons=[row.person for row in kept if row.person] or None,
        images=partial(_images, paths, folder, options, places),
        classes=list(dict.fromkeys(classes + in_order(names))),
        left_out=len(inside) - len(kept),
        notes=split_note(splits, (row.split for row in rows)),
    )


def _rows(file: Any, path: Path, labels: list[str | None], options: Options, by_column: bool) -> Iterator[_Row]:
    further = [_texts(file, _column(file, path, condition.column, "--by")) for condition in options.by]
    persons = _persons(file, path, options)
    splits = _texts(file, _column(file, path, options.split_column or "split", "--split-column")) if by_column else []
    for at, name in enumerate(_file_names(file, path, options)):
        yield _Row(
            name=name or f"{path.stem}_{at}",
            label=labels[at],
            conditions=conditions_of(options.by, [cells[at] for cells in further]),
            person=persons[at] if persons else None,
            split=split_key(splits[at]) if by_column else None,
        )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    refuse_special_file(path)
    try:
        with path.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise ShardError(f"{path} is not a readable Parquet file: {error} Download it again.") from error


def _leaves(file: Any) -> set[str]:
    return {column.path for column in file.schema}


def _fields(file: Any) -> list[str]:
    """The columns, and the fields within them as `outer.inner`."""
    return file.schema_arrow.names + sorted(name for name in _leaves(file) if name.count(".") == 1)


def _image_columns(file: Any) -> list[str]:
    """Those of Hugging Face's images, which have `bytes` and `path`, and plain binary ones."""
    columns = [name.removesuffix(".bytes") for name in sorted(_leaves(file)) if name.partition(".")[2] == "bytes"]
    return columns + [field.name for field in file.schema_arrow if str(field.type) in ("binary", "large_binary")]


def _image_column(file: Any, path: Path, wanted: str | None) -> str:
    columns = _image_columns(file)
    if (at := find_column(columns, (wanted,) if wanted else ("image", "img"))) is not None:
        return columns[at]
    if not columns:
        raise ShardError(
            f"{path} has no column of images. If it is a table of file names and labels, give the folder of the images "
            "as the source, and this file with --labels."
        )
    if wanted or len(columns) > 1 or names_masks(columns[0]):
        raise ShardError(f"{path} has images in {excerpt(columns)}. Name that of the photographs with --file-column.")
    return columns[0]


def _column(file: Any, path: Path, name: str, flag: str) -> str:
    columns = list(dict.fromkeys(_fields(file)))
    if (at := find_column(columns, (name,))) is None:
        raise ShardError(f"{path} has no column {name!r}. Give {flag} one of: {excerpt(columns)}.")
    return columns[at]


def _has_splits(path: Path, options: Options) -> bool:
    with _open(path) as file:
        return options.split_column is not None or find_column(file.schema_arrow.names, ("split",)) is not None


def _values(file: Any, column: str) -> list[Any]:
    return file.read([column], use_threads=False).flatten().column(0).to_pylist()


def _texts(file: Any, column: str) -> list[str]:
    """A column's cells. Hugging Face stores a class as its index, and -1 for an image without one."""
    names = _class_names(file, column)
    by_index: dict[object, str] = {-1: "", **dict(enumerate(names))} if names else {}

    def named(value: Any) -> Any:
        return list(map(named, value)) if isinstance(value, list) else by_index.get(value, value)

    return [cell_text(named(value)) for value in _values(file, column)]


def _file_names(file: Any, path: Path, options: Options) -> list[str | None]:
    names = f"{_image_column(file, path, options.file_column)}.path"
    return _values(file, names) if names in _leaves(file) else [None] * file.metadata.num_rows


def _labels(file: Any, path: Path, options: Options) -> tuple[list[str | None], list[str]]:
    """Each row's class, or None, and the classes that the file or the options name."""
    columns = file.schema_arrow.names
    if options.unlabelled:
        return [UNLABELLED] * file.metadata.num_rows, [UNLABELLED]
    if is_named_task(options.task, columns) and options.label_column is None:
        options.refuse(f"--task {options.task}", "negative")
        task = Task.find(options.task, columns, path)
        flags = [[_flag(value, path, columns[at]) for value in _values(file, columns[at])] for at in task.columns]
        return [task.label(row) for row in zip(*flags, strict=True)], list(task.classes)
    if (labelling := Labelling.of(columns, options)) is None:
        raise ShardError(
            f"{path} has no column {options.label_column or options.task or 'label'!r}. "
            f"Name the labels with --label-column, or an attribute with --task. It has: {excerpt(columns)}."
        )
    if labelling.columns[0] in _image_columns(file):
        raise ShardError(
            f"{labelling.columns[0]!r} in {path} holds images, such as masks. Give --label-column a column of classes, "
            "or take the photographs alone with --unlabelled."
        )
    names = _class_names(file, labelling.columns[0])
    if names and options.task is None and len(labelling.columns) == 1:  # These are classes, whatever they look like.
        labelling = replace(labelling, options=replace(options, classes=tuple(names)))
    else:
        names = labelling.classes([])
    return labelling.labels(list(zip(*(_texts(file, name) for name in labelling.columns), strict=True)), path), names


def _flag(value: object, path: Path, column: str) -> bool:
    if (result := flag(value)) is None:
        raise ShardError(f"{column} in {path} holds {value!r:.40}. --task needs true or false; else use --labels.")
    return result


def _class_names(file: Any, column: str) -> list[str]:
    try:
        feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][column]
        return list(feature.get("feature", feature)["names"])
    except (TypeError, KeyError, ValueError, AttributeError):  # Not from Hugging Face, or without class names.
        return []


def _persons(file: Any, path: Path, options: Options) -> list[str]:
    columns = file.schema_arrow.names
    if options.persons is not None and find_column(columns, (str(options.persons),)) is not None:
        column: str | None = _column(file, path, str(options.persons), "--persons")
    elif not options.reads_persons:
        return []
    elif options.person_column is not None:
        column = _column(file, path, options.person_column, "--person-column")
    else:
        labelling = Labelling.of(columns, options)
        column = person_column_in(_fields(file), path, labelling.flag_columns if labelling else ())
        if column is not None:
            refuse_flags_as_persons(column, map(cell_text, _values(file, column)), path)
    persons = [person_key(cell_text(value)) for value in _values(file, column)] if column else []
    if "" in persons:
        raise ShardError(f"Row {persons.index('')} of {path} has no {column}. Fill it in, or give --no-persons.")
    return persons


def _images(paths: list[Path], folder: Path, options: Options, kept: list[int], rows: Sequence[int]) -> Iterator[bytes]:
    """`kept` has each row's place among those of all the files.

    A row without bytes is followed to its path, but only within the source's folder.
    """
    listing = cache(partial(list_folder, folder))

    @cache
    def on_disk(path: Path) -> list[Path | None]:
        found = listing()
        with _open(path) as file:
            cells = [name or "" for name in _file_names(file, path, options)]
        splits = [split_named_in(path.stem)] * len(cells)
        positions = FileNames(found.images, found.root.name).match(cells, splits, options.path_prefix)
        return [None if at is None else found.root / found.images[at] for at in positions]

    for path, row, cell in _cells(paths, options, [kept[row] for row in rows]):
        data = cell["bytes"] if isinstance(cell, dict) else cell
        if not data and isinstance(cell, dict) and cell.get("path") and (image := on_disk(path)[row]):
            data = read_image_file(image)
        yield data or b""


def _cells(paths: list[Path], options: Options, places: list[int]) -> Iterator[tuple[Path, int, Any]]:
    """The file, the row in it and the image's cell for each place. Only the row groups that hold one are read."""
    wanted = set(places)
    place = 0
    for path in paths:
        first_of_file = place
        with _open(path) as file:
            columns = [_image_column(file, path, options.file_column)]
            for group in range(file.num_row_groups):
                its = range(place, place + file.metadata.row_group(group).num_rows)
                place = its.stop
                if wanted.isdisjoint(its):
                    continue
                batches = file.iter_batches(16, [group], columns, use_threads=False)
                cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
                yield from (
                    (path, at - first_of_file, cell) for at, cell in zip(its, cells, strict=True) if at in wanted
                )
