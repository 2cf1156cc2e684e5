"""Tables whose cells have types: xlsx, JSON and Parquet. Each cell becomes the text that CSV would hold."""

import json
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ShardError
from ..limits import MAX_FILE_BYTES, check_file_size
from ..names import composed
from .base import FILE_COLUMNS, HEADER_LINES, Header, Row, Table, find_column, trimmed
from .text import read_lines

# Where a JSON object keeps its rows, if it is not itself a mapping from files to labels.
_CONTAINERS = ("labels", "annotations", "samples", "items", "data", "images", "_via_img_metadata")


@dataclass
class Grid(Table):
    path: Path
    sheets: dict[str, list[Row]]
    # How many rows may be the header. Formats with named fields have exactly one.
    head_rows: int = 1
    partial: frozenset[str] = frozenset()

    def heads(self) -> Iterator[Header]:
        for sheet, rows in self.sheets.items():
            yield from (Header(*row, sheet, partial=self.partial) for row in rows[: self.head_rows])

    def below(self, header: Header) -> Iterator[Row]:
        return (row for row in self.sheets[header.sheet] if row[0] > header.line and row[1])


def cell_text(value: object) -> str:
    """A list is several findings, and a Hugging Face image is its path."""
    if isinstance(value, list):
        return "|".join(map(cell_text, value)) if len(value) > 1 else f"[{''.join(map(cell_text, value))}]"
    if isinstance(value, dict) and "path" in value:
        return cell_text(value["path"])
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else composed(str(value)).strip()


def xlsx(path: Path) -> Grid:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_file_size(f"{path}, unpacked,", sum(item.file_size for item in archive.infolist()), 4 * MAX_FILE_BYTES)
    sheets = {}
    with (
        warnings.catch_warnings(action="ignore"),  # About styles and other parts that are not read.
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        for sheet in book.worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some writers state them wrongly.
                rows = (trimmed([cell_text(value) for value in row]) for row in sheet.iter_rows(values_only=True))
                sheets[sheet.title] = [row for row in enumerate(rows, 1) if row[1]]
    return Grid(path, sheets, HEADER_LINES)


def jsonl(path: Path) -> Grid:
    records = []
    for line, text in enumerate(read_lines(path), 1):
        if text.strip():
            try:
                records.append((line, {**json.loads(text)}))
            except (ValueError, TypeError) as error:
                raise ShardError(
                    f"{path}, line {line}: this is not one JSON object. Write one on each line."
                ) from error
    return _of_records(path, records)


def whole_json(path: Path) -> Grid:
    """A list of records or of pairs, a mapping from files to labels, columns, or COCO. A row's number is its "line"."""
    try:
        content = json.loads("".join(read_lines(path)))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return jsonl(path)
    if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
        content = list(_coco(content))
    if isinstance(content, dict) and _has_columns(content):
        content = _rows_of_columns(content)
    if isinstance(content, dict):
        content = next((content[key] for key in _CONTAINERS if isinstance(content.get(key), list | dict)), content)
    items = content.items() if isinstance(content, dict) else content
    return _of_records(path, enumerate(map(_record, items), 1))


def json_fields(path: Path) -> list[str]:
    """The fields of a file that holds one JSON object. Any other file has none."""
    try:
        return list(flattened({**json.loads("".join(read_lines(path)))}))
    except (ValueError, TypeError, RecursionError):
        return []


def _has_columns(content: dict[str, Any]) -> bool:
    is_nested = all(isinstance(column, list | dict) for column in content.values())
    return is_nested and find_column(list(content), FILE_COLUMNS) is not None


def _rows_of_columns(content: dict[str, Any]) -> list[dict[str, Any]]:
    """A column is a list or, as pandas writes it, a mapping from each row's index."""
    rows: dict[object, dict[str, Any]] = {}
    for name, column in content.items():
        for index, cell in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(index, {})[name] = cell
    return list(rows.values())


def _record(item: Any) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    file, value = item
    if isinstance(value, dict):
        return {"file": value.get("filename", file), **value}
    return {"file": file, "label": value}


def _coco(content: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each image, with the categories of its annotations as a list of findings."""
    categories = {category["id"]: category["name"] for category in content["categories"]}
    found: dict[object, dict[str, None]] = {}
    for annotation in content["annotations"]:
        found.setdefault(annotation["image_id"], {})[categories[annotation["category_id"]]] = None
    return ({**image, "label": list(found.get(image["id"], ()))} for image in content["images"])


def _of_records(path: Path, records: Iterable[tuple[int, dict[str, Any]]]) -> Grid:
    flat = [(line, flattened(record)) for line, record in records]
    uses = Counter(key for _, record in flat for key in record)
    rows = [(line, [cell_text(record.get(key)) for key in uses]) for line, record in flat]
    partial = frozenset(key for key, count in uses.items() if count < len(flat))
    return Grid(path, {"": [(0, list(uses)), *rows]}, partial=partial)


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A field within a field is the column `outer.inner`. A list of objects gives a list for each of their fields."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and "path" not in value:
            flat |= flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            for item in value:
                for name, inner in flattened(item, f"{prefix}{key}.").items():
                    listed = flat.setdefault(name, [])
                    listed += [part for part in (inner if isinstance(inner, list) else [inner]) if part not in listed]
        else:
            flat[prefix + key] = value
    return flat


def parquet(path: Path) -> Grid:
    import pyarrow.parquet

    with path.open("rb") as stream:
        table = pyarrow.parquet.ParquetFile(stream).read(use_threads=False)
    columns = [map(cell_text, column.to_pylist()) for column in table.columns]
    return Grid(path, {"": [(0, table.column_names), *enumerate(map(list, zip(*columns, strict=True)), 1)]})
