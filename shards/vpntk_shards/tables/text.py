"""Tables of separated text."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..errors import ShardError
from ..limits import MAX_FILE_BYTES, check_file_size, refuse_special_file
from ..names import composed
from .base import HEADER_LINES, Column, Header, Row, Table, find_column, trimmed

SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# How xlsx, xls and Parquet files start.
_OTHER_TABLES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")


def read_lines(path: Path) -> list[str]:
    from charset_normalizer import from_bytes

    refuse_special_file(path)
    try:
        check_file_size(path, path.stat().st_size)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ShardError(f"Cannot read the table {path}: {cause}. Check its path, or restore it.") from error
    check_file_size(f"{path}, unpacked,", len(data))
    # With one letter to judge by, it takes the first encoding in which all bytes are valid, however odd the words look.
    text = from_bytes(data, 1, 1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if text is None or data.startswith(_OTHER_TABLES):
        raise ShardError(f"{path} is not a text table. Save it as CSV in UTF-8, or as .xlsx, .jsonl or .parquet.")
    # This guards the guarantee: one row in another encoding would change how the letters of all others are read.
    if text.encoding == "cp1252" and any(_is_utf_8(line) for line in data.splitlines() if not line.isascii()):
        raise ShardError(f"{path} has some lines in UTF-8 and others in another encoding. Save all of it as UTF-8.")
    return list(io.StringIO(composed(str(text)), newline=None))


def _is_utf_8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line


class TextTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = read_lines(path)

    def heads(self) -> Iterator[Header]:
        for number, line in enumerate(self.lines[:HEADER_LINES], 1):
            text = line[: csv.field_size_limit()]
            # The right separator is the one under which the wanted columns appear.
            for separator in sorted(filter(text.count, SEPARATORS), key=text.count, reverse=True) or ",":
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
                yield Header(number, cells, separator=separator)

    def below(self, header: Header) -> Iterator[Row]:
        width = len(header.cells)
        for line, cells in self._rows(header.line, header.separator):
            if len(cells) > width:
                raise self.fault(line, f"{len(cells)} cells under {width} columns. Quote cells that hold a separator.")
            yield line, cells

    def swallowed(self, header: Header, column: Column) -> Iterator[tuple[int, str]]:
        at = find_column(header.cells, column) or 0
        if not any('"' in line for line in self.lines):
            return
        for last, cells in self._rows(header.line, header.separator):
            for line in range(last - sum(cell.count("\n") for cell in cells), last):
                inner = self.lines[line].split(header.separator)
                if len(inner) > max(at, 1) and (cell := inner[at].strip()) not in cells:
                    yield line + 1, cell

    def rows(self, start: int, like: int, separators: str = SEPARATORS) -> Iterator[Row]:
        """Line numbers and stripped cells from index `start` on, separated as line `like` is. Skips empty rows."""
        return self._rows(start, _separator(self.lines[like], separators))

    def _rows(self, start: int, separator: str) -> Iterator[Row]:
        reader = csv.reader(islice(self.lines, start, None), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for raw in filter(None, reader):
                if cells := trimmed(raw):
                    yield start + reader.line_num, cells
        except csv.Error as error:
            raise self.fault(start + reader.line_num, f"{error}. Check the quotes up to this line.") from error

    def pairs(self) -> Iterator[Row]:
        """Two columns without a header, as CelebA has them."""
        filled = (line for line in reversed(range(len(self.lines))) if self.lines[line])
        last = next((line for line in filled if re.search(r"\w", self.lines[line])), None)
        if last is None:
            raise ShardError(f"{self.path} is empty. It needs a row for each image.")
        return (row for row in self.rows(0, like=last, separators=SEPARATORS + " ") if len(row[1]) == 2)


def _separator(line: str, separators: str) -> str:
    try:
        return csv.Sniffer().sniff(line[:2000].replace('"', ""), delimiters=separators).delimiter
    except csv.Error:  # A line of one cell.
        return ","
