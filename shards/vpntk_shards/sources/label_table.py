"""A folder of images, and a table that labels them."""

from pathlib import Path

from ..errors import ShardError
from ..files import Listing, read_image_file
from ..names import FileNames, folded, in_order
from ..persons import person_key
from ..tables import FILE_COLUMNS, LABEL_COLUMNS, PERSON_COLUMNS, Table, find_column
from .base import Options, Source


def read(listing: Listing, path: Path, options: Options) -> Source:
    options.refuse("a folder with --labels", "split")
    table = Table(path)
    header = table.find_header(FILE_COLUMNS, LABEL_COLUMNS)
    if header is None:
        raise ShardError(
            f"{path} has no header with the columns 'file' and 'label'. Add a line such as: file,label,person"
        )
    has_persons = options.persons is None and find_column(table.cells(header), ("person",)) is not None
    files, root = FileNames(listing.images), listing.root.absolute()
    rows: dict[int, tuple[str, str]] = {}
    missing = set()
    for line, (file, label, cell) in table.records(header, FILE_COLUMNS, LABEL_COLUMNS, PERSON_COLUMNS[:1]):
        position, person = _find(files, root, file), person_key(cell)
        if position is None:
            missing.add(file)
            continue
        if not label or (has_persons and not person):
            raise table.fault(line, f"{file!r} has no {'person' if label else 'label'}. Fill it in, or drop the row.")
        row = (label, person)
        if rows.setdefault(position, row) != row:
            raise table.fault(line, f"{file!r} is listed again, with other values. Keep one row for each image.")
    positions = sorted(rows)
    names = [listing.images[position] for position in positions]
    labels = [rows[position][0] for position in positions]
    classes = in_order(labels)
    if not options.classes_declared:
        _refuse_two_spellings(path, classes)
    unlisted = [name for position, name in enumerate(listing.images) if position not in rows]
    return Source(
        names=names,
        labels=labels,
        persons=[rows[position][1] for position in positions] if has_persons else None,
        images=(read_image_file(root / name) for name in names),
        root=root,
        classes=classes,
        missing=len(missing),
        skipped=sorted([name for name in listing.others if root / name != path.absolute()] + unlisted),
    )


def _find(files: FileNames, root: Path, cell: str) -> int | None:
    """Cells are only compared with the folder's listing, so none can reach a file outside it."""
    position = files.find(cell)
    for prefix in (f"{root}/", f"{root.name}/"):
        if position is None and cell.startswith(prefix):
            position = files.find(cell.removeprefix(prefix))
    return position


def _refuse_two_spellings(path: Path, classes: list[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if first.setdefault(folded(name), name) != name:
            raise ShardError(
                f"{path} has the labels {first[folded(name)]!r} and {name!r}. "
                "Give --classes with one spelling to merge them, or with both to keep them apart."
            )
