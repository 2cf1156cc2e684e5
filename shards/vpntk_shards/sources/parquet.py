"""Parquet files as Hugging Face writes them: a column of encoded images beside columns of labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

from ..classes import excerpt
from ..errors import ShardError
from ..files import Listing
from ..names import in_order
from ..persons import person_key
from ..tables import LABEL_COLUMNS, column_key, find_column
from .base import SPLIT_NAMES, Options, Source
from .tasks import find_task, flag

NO_SPLIT = ""
# A file name that more rows share, such as `image.png`, names none of them.
_MOST_NAMESAKES = 10


def files_by_split(listing: Listing) -> dict[str, list[Path]]:
    """A folder's Parquet files that hold images, by the split that their path names."""
    files: dict[str, list[Path]] = {}
    for name in listing.others:
        if name.lower().endswith(".parquet") and "/." not in f"/{name}":
            with _open(listing.root / name) as file:
                if _image_column(file) is not None:
                    named = [SPLIT_NAMES[word] for word in re.split(r"[^a-z]+", name.lower()) if word in SPLIT_NAMES]
                    files.setdefault(named[-1] if named else NO_SPLIT, []).append(listing.root / name)
    return files


def read_folder(root: Path, files: dict[str, list[Path]], options: Options) -> Source:
    split = options.chosen_split(set(files) - {NO_SPLIT}, root)
    paths = files[split or NO_SPLIT]
    if len(folders := sorted({path.parent for path in paths})) > 1:
        raise ShardError(f"{folders[0]} and {folders[1]} may be two versions of the same images. Pack one of them.")
    source = _read(paths, options)
    source.skipped = [str(path.relative_to(root)) for path in files.get(NO_SPLIT, []) if split]
    return source


def read_file(path: Path, options: Options) -> Source:
    options.refuse("a single Parquet file", "split")
    return _read([path], options)


def _read(paths: list[Path], options: Options) -> Source:
    names: list[str] = []
    labels: list[str | None] = []
    persons: list[str] = []
    classes: list[str] = []
    ids: list[str | None] = []
    for path in paths:
        with _open(path) as file:
            own = _file_names(file, path)
            ids += own
            names += [name or f"{path.stem}_{row}" for row, name in enumerate(own)]
            its_labels, its_classes = _labels(file, path, options)
            labels += its_labels
            classes += its_classes
            persons += _persons(file, path, options)
    uses = Counter(ids)
    keep = [label is not None for label in labels]
    kept = [label for label in labels if label is not None]
    if persons and len(persons) != len(names):
        raise ShardError(f"Only some Parquet files in {paths[0].parent} have a column of persons. Add it to all.")
    return Source(
        names=list(compress(names, keep)),
        labels=kept,
        persons=list(compress(persons, keep)) or None,
        images=compress(_images(paths), keep),
        classes=list(dict.fromkeys(classes + in_order(kept))),
        ids=[name if name and uses[name] <= _MOST_NAMESAKES else None for name in compress(ids, keep)],
        left_out=len(labels) - len(kept),
    )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise ShardError(f"{path} is not a readable Parquet file: {error} Download it again.") from error


def _leaves(file: Any) -> dict[str, str]:
    return {column.path: column.physical_type for column in file.schema}


def _image_column(file: Any) -> str | None:
    """`image.bytes` or the like, or a plain binary column."""
    columns = [name for name in _leaves(file) if name.endswith(".bytes") and name.count(".") == 1]
    columns += [field.name for field in file.schema_arrow if str(field.type) in ("binary", "large_binary")]
    return min(columns, key=lambda name: name.partition(".")[0].lower() not in ("image", "img"), default=None)


def _values(file: Any, column: str) -> list[Any]:
    return file.read([column], use_threads=False).flatten().column(0).to_pylist()


def _file_names(file: Any, path: Path) -> list[str | None]:
    if (column := _image_column(file)) is None:
        raise ShardError(f"{path} has no column of images. If it is a table of labels, save it as CSV for --labels.")
    names = column.partition(".")[0] + ".path"
    return _values(file, names) if names in _leaves(file) else [None] * file.metadata.num_rows


def _labels(file: Any, path: Path, options: Options) -> tuple[list[str | None], list[str]]:
    """Each row's class, or None, and the classes that the file or the task names."""
    columns = file.schema_arrow.names
    if options.task is not None:
        options.refuse("Parquet with --task", "labels")
        task = find_task(options.task, columns, path)
        flags = [[_flag(value, path, columns[at]) for value in _values(file, columns[at])] for at in task.columns]
        return [task.label(row) for row in zip(*flags, strict=True)], list(task.classes)
    wanted = (column_key(str(options.labels)),) if options.labels else (*LABEL_COLUMNS, "labels")
    at = find_column(columns, wanted)
    if at is None or columns[at] not in _leaves(file):
        raise ShardError(
            f"{path} has no column {wanted[0]!r} with one label for each image. "
            f"Name a column with --labels, or an attribute with --task. It has: {excerpt(columns)}."
        )
    names = _class_names(file, columns[at])
    # Hugging Face stores a class as its index, and -1 for an image without one.
    by_index: dict[object, str | None] = {
        None: None,
        "": None,
        **({-1: None} if names else {}),
        **dict(enumerate(names)),
    }
    return [by_index.get(value, str(value)) for value in _values(file, columns[at])], names


def _flag(value: object, path: Path, column: str) -> bool:
    if (result := flag(value)) is None:
        raise ShardError(f"{column} in {path} holds {value!r:.40}. --task needs true or false; else use --labels.")
    return result


def _class_names(file: Any, column: str) -> list[str]:
    try:
        return list(json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][column]["names"])
    except (TypeError, KeyError, ValueError):  # The file was not written by Hugging Face, or names no classes.
        return []


def _persons(file: Any, path: Path, options: Options) -> list[str]:
    columns = file.schema_arrow.names
    at = find_column(columns, (column_key(str(options.persons or "person")),))
    if at is None:
        return []
    persons = ["" if value is None else person_key(str(value)) for value in _values(file, columns[at])]
    if "" in persons:
        raise ShardError(f"Row {persons.index('')} of {path} has no {columns[at]}. Fill it in, or drop the row.")
    return persons


def _images(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with _open(path) as file:
            for batch in file.iter_batches(16, columns=[_image_column(file)], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""
