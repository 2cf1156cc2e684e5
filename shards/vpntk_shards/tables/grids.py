"""Tables whose cells have types: xlsx, JSON Lines and Parquet. Each cell becomes the text that CSV would hold."""

import json
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..errors import ShardError
from ..limits import MAX_FILE_BYTES, check_file_size
from ..names import composed
from .base import HEADER_LINES, Header, Row, Table, trimmed
from .text import read_lines


@dataclass
class Grid(Table):
    path: Path
    sheets: dict[str, list[Row]]
    # How many rows may be the header. Formats with named fields have exactly one.
    head_rows: int = 1

    def heads(self) -> Iterator[Header]:
        return (Header(*row, sheet) for sheet, rows in self.sheets.items() for row in rows[: self.head_rows])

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
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [cell_text(record.get(key)) for key in keys]) for line, record in records]
    return Grid(path, {"": [(0, keys), *rows]})


def parquet(path: Path) -> Grid:
    import pyarrow.parquet

    with path.open("rb") as stream:
        table = pyarrow.parquet.ParquetFile(stream).read(use_threads=False)
    columns = [map(cell_text, column.to_pylist()) for column in table.columns]
    return Grid(path, {"": [(0, table.column_names), *enumerate(map(list, zip(*columns, strict=True)), 1)]})
