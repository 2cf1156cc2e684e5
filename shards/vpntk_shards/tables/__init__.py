"""Tables, as people, spreadsheets and data tools save them."""

from pathlib import Path

from ..errors import ShardError
from ..files import unzipped
from ..limits import check_file_size, refuse_special_file
from . import grids
from .base import FILE_COLUMNS, Column, Header, Table, column_key, find_column
from .text import SEPARATORS, TextTable

__all__ = [
    "FILE_COLUMNS",
    "SEPARATORS",
    "Column",
    "Header",
    "Table",
    "TextTable",
    "column_key",
    "find_column",
    "open_table",
]

LABEL_COLUMNS = ("label", "class", "labels", "annotations.result.value.choices")
PERSON_COLUMNS = ("person", "person_id", "identity", "celeb_id", "patient", "patient_id")

_READERS = {
    ".xlsx": grids.xlsx,
    ".xlsm": grids.xlsx,
    ".json": grids.whole_json,
    ".jsonl": grids.jsonl,
    ".ndjson": grids.jsonl,
    ".manifest": grids.jsonl,
    ".parquet": grids.parquet,
}


def open_table(path: Path) -> Table:
    """A spreadsheet, JSON, JSON Lines or Parquet by its extension, and any other file as separated text."""
    if path.is_dir() or path.suffix.lower() in (".xml", ".yaml", ".yml"):
        raise ShardError(f"{path} is not a table. Write a CSV with the columns file and label from it, and give that.")
    reader = _READERS.get(unzipped(path).suffix.lower())
    if reader is None:
        return TextTable(path)
    refuse_special_file(path)
    try:
        check_file_size(path, path.stat().st_size)
        return reader(path)
    except ShardError:
        raise
    except Exception as error:  # Each library has its own types for a damaged file.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ShardError(f"Cannot read the table {path}: {cause}. Check its path, or save it as CSV.") from error
