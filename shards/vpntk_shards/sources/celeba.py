"""CelebA and CelebAMask-HQ, in the layouts in which they are handed out."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..classes import conditions_of, excerpt
from ..errors import ShardError
from ..files import IMAGE_EXTENSIONS, list_folder, unzipped
from ..matching import FileNames
from ..names import SPLIT_NAMES
from ..persons import persons_in_table, require_all
from ..tables import FILE_COLUMNS, SEPARATORS, TextTable, find_column, open_table
from .base import Options, Source, read_files
from .labelling import Task, flag, is_named_task

_ATTRIBUTES = ("list_attr_celeba.txt", "list_attr_celeba.csv", "CelebAMask-HQ-attribute-anno.txt")
_PARTITIONS = ("list_eval_partition.txt", "list_eval_partition.csv")
_IDENTITIES = ("identity_CelebA.txt", "identity_CelebA.csv")
_HQ_ORIGINALS = ("CelebA-HQ-to-CelebA-mapping.txt",)
_IMAGES = ("img_align_celeba", "img_align_celeba_png", "CelebA-HQ-img", "img_celeba")
_SUBFOLDERS = ("", "Anno", "Eval", "Img")

_SPLITS = {"0": "train", "1": "valid", "2": "test", **SPLIT_NAMES}
_SEPARATORS = SEPARATORS + " "
_IMAGE_NAME = re.compile(rf"0*(\w+)\.(?:{'|'.join(sorted(IMAGE_EXTENSIONS))})\b", re.IGNORECASE)
# A header with two of these is CelebA's.
_TYPICAL = frozenset({"5_o_clock_shadow", "bangs", "black_hair", "blond_hair", "brown_hair", "smiling", "wearing_hat"})


class _Row(NamedTuple):
    line: int
    file: str
    label: str | None
    conditions: tuple[str, ...]


def is_celeba(source: str | Path) -> bool:
    """Whether a folder has CelebA's attribute file or its image folder."""
    return _find(Path(source).expanduser(), _ATTRIBUTES + _IMAGES) is not None


def is_attribute_file(path: Path, task: str) -> bool:
    """Whether a table is CelebA's list of attributes, in any spelling: by its name, or by those of its columns."""
    if path.name in _ATTRIBUTES:
        return True
    if unzipped(path).suffix.lower() in (".xlsx", ".json", ".jsonl", ".parquet"):
        return False
    lines = TextTable(path).lines
    words = re.findall(r"\w+", " ".join(lines[: _first_image(lines)]).lower())
    return is_named_task(task, words) or len(_TYPICAL.intersection(words)) > 1


def splits(root: Path) -> set[str]:
    """The splits that have an image on disk. A partial copy often has only `train`."""
    originals = _originals(root)
    names = [originals.get(_key(name), name) for name in list_folder(_find(root, _IMAGES) or root).images]
    return set(filter(None, map(_partition(root, names).get, map(_key, names))))


def read(root: Path, options: Options) -> Source:
    options.refuse_columns("CelebA")
    attributes = options.labels or _find(root, _ATTRIBUTES)
    if attributes is None:
        raise ShardError(
            f"{root} has no CelebA label file ({', '.join(_ATTRIBUTES)}). Put one there, or give --labels."
        )
    if options.task is None and not options.unlabelled:
        raise ShardError(f"{root} is CelebA. Choose its classes with --task gender, hair or an attribute's name.")
    table = TextTable(attributes)
    listing = list_folder(_find(root, _IMAGES) or root)
    task, rows = _labelled_rows(table, options)
    absent = _blank_other_rows(table, listing.images)
    originals = _originals(root)
    partition = _partition(root, [originals.get(_key(name), name) for name in listing.images])
    split = options.chosen_split(set(partition.values()), root)
    files = FileNames(listing.images)
    listed: dict[int, _Row] = {}
    # The original name of each image of the split.
    inside: dict[int, str] = {}
    absent_originals = (_key(originals[key]) if key in originals else key for key in absent)
    missing = sum(split in (None, its) for its in map(partition.get, absent_originals))
    for row in rows:
        position = files.find(row.file)
        original = originals.get(_key(row.file), row.file)
        its_split = partition.get(_key(original))
        is_inside = split in (None, its_split)
        if position is None:
            missing += is_inside
            continue
        first = listed.setdefault(position, row)
        if (first.label, first.conditions) != (row.label, row.conditions):
            raise table.fault(
                row.line, f"{row.file!r} is listed again, with other values. Keep one row for each image."
            )
        if split is not None and its_split is None:
            raise ShardError(f"{_find(root, _PARTITIONS)} has no row for {original!r}. Add it, or remove that file.")
        if is_inside:
            inside[position] = original
    chosen = sorted(position for position in inside if listed[position].label is not None)
    left_out = len(inside) - len(chosen)
    folder = listing.root.relative_to(root).as_posix()
    excluded = {at for at in chosen if any(options.excludes(f"{top}/{listing.images[at]}") for top in (folder, "."))}
    chosen = [position for position in chosen if position not in excluded]
    names = [listing.images[position] for position in chosen]
    return Source(
        names=names,
        labels=[listed[position].label or "" for position in chosen],
        conditions=[listed[position].conditions for position in chosen] if options.by else None,
        persons=_persons(root, [inside[position] for position in chosen], options),
        images=partial(read_files, listing.root, names),
        root=listing.root,
        classes=list(task.classes),
        missing=missing,
        left_out=left_out,
        skipped=sorted(
            listing.others + [name for at, name in enumerate(listing.images) if at not in listed or at in excluded]
        ),
    )


def _persons(root: Path, names: list[str], options: Options) -> list[str] | None:
    path = _find(root, _IDENTITIES) if options.reads_persons else options.persons
    if path is None or not names:
        return None
    table = open_table(path)
    if isinstance(table, TextTable):
        _blank_other_rows(table, names)
    persons = persons_in_table(table, FileNames(names), options.file_column, options.person_column, options.path_prefix)
    return require_all(persons, names, path)


def _blank_other_rows(table: TextTable, files: Collection[str]) -> dict[str, str]:
    """Blank the rows that cannot mean one of these files, and give the rest of each by its file's `_key`.

    A partial copy has lists of ten times its length, and parsing those would take longer than decoding its images.
    """
    wanted = set(map(_key, files))
    others = {}
    for line, match in enumerate(map(_IMAGE_NAME.search, table.lines)):
        if match and (key := match[1].lower()) not in wanted:
            others[key] = match.string.replace(match[0], "")
            table.lines[line] = ""
    return others


def _first_image(lines: list[str]) -> int:
    return next((line for line, text in enumerate(lines) if _IMAGE_NAME.search(text)), 0)


def _find(root: Path, names: tuple[str, ...]) -> Path | None:
    return next((path for name in names for folder in _SUBFOLDERS if (path := root / folder / name).exists()), None)


def _key(name: str) -> str:
    """The end of an image's name, without leading zeros. That is the same in every spelling that finds the file."""
    match = _IMAGE_NAME.search(name)
    return (match[1] if match else name.lstrip("0") or "0").lower()


def _labelled_rows(table: TextTable, options: Options) -> tuple[Task, Iterator[_Row]]:
    """The task, and the rows. The header is the last line of text above the first image."""
    first = _first_image(table.lines)
    above = next((line for line in reversed(range(first)) if re.search(r"[^\W\d]", table.lines[line])), None)
    if above is None:
        raise ShardError(f"{table.path} is not a list of attributes. It needs a line of names, then a row per image.")
    _, header = next(table.rows(above, like=above, separators=_SEPARATORS))
    width = len(next(table.rows(first, like=first, separators=_SEPARATORS))[1])
    below = table.rows(first, like=first, separators=_SEPARATORS)
    # The official header has no name for the file column, which comes first. pandas gives it an empty one.
    if len(header) == width - 1:
        header = ["", *header]
    file_column = find_column(header, (*FILE_COLUMNS, ""))
    if len(header) != width or file_column is None:
        raise table.fault(above + 1, f"these names do not fit the {width - 1} values of each row. Restore the file.")
    attributes = header[:file_column] + header[file_column + 1 :]
    task = Task.find(options.task, attributes, table.path)
    further = []
    for condition in options.by:
        if (at := find_column(attributes, (condition.column,))) is None:
            raise ShardError(f"{table.path} has no {condition.column!r}. Give --by one of: {excerpt(attributes)}.")
        further.append(at)

    def rows() -> Iterator[_Row]:
        for line, cells in below:
            if len(cells) != width:
                raise table.fault(line, f"{len(cells) - 1} values instead of {width - 1}. Restore or drop the row.")
            file = cells.pop(file_column)
            flags = []
            for column in task.columns:
                if (value := flag(cells[column])) is None:
                    raise table.fault(line, f"{attributes[column]} is {cells[column]!r}. Make it 1 or -1.")
                flags.append(value)
            yield _Row(line, file, task.label(flags), conditions_of(options.by, [cells[at] for at in further]))

    return task, rows()


def _partition(root: Path, files: Collection[str]) -> dict[str, str]:
    """The split of each image, by its `_key`. Only the rows of `files` are checked. Empty without a partition file."""
    if (path := _find(root, _PARTITIONS)) is None:
        return {}
    table = TextTable(path)
    others = _blank_other_rows(table, files)
    meanings = {rest: _SPLITS.get(rest.strip(_SEPARATORS + '"\n').removesuffix(".0")) for rest in set(others.values())}
    partition = {key: split for key, rest in others.items() if (split := meanings[rest])}
    columns = FILE_COLUMNS, ("partition", "split")
    header = table.find_header(*columns)
    for line, (file, value) in table.records(header, *columns) if header else table.pairs():
        if _IMAGE_NAME.search(file):
            if (split := _SPLITS.get(value.lower().removesuffix(".0"))) is None:
                raise table.fault(line, f"the partition is {value!r}. Make it 0 (train), 1 (valid) or 2 (test).")
            if partition.setdefault(_key(file), split) != split:
                raise table.fault(line, f"{file!r} is in two partitions. Keep one row for each image.")
    if not partition:
        raise ShardError(f"{path} lists no image. Each row needs a file name and 0, 1 or 2.")
    return partition


def _originals(root: Path) -> dict[str, str]:
    """CelebAMask-HQ renumbers its images. Partitions and identities go by the original names."""
    if (path := _find(root, _HQ_ORIGINALS)) is None:
        return {}
    return {_key(cells[0]): cells[2] for line in TextTable(path).lines if len(cells := line.split()) == 3}
