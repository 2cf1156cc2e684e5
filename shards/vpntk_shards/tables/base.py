"""What all kinds of table share: finding the header, and the rows below it."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ShardError

HEADER_LINES = 100
FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "image_id", "key", "data.image")
# A line's number, from 1, and its cells.
Row = tuple[int, list[str]]
# The names that a column may have, the best first.
Column = tuple[str, ...]


def column_key(name: str) -> str:
    """A column's name without regard to letter case, or to spaces and hyphens for underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def find_column(header: Sequence[str], names: Column) -> int | None:
    """The position of the first of `names` that the header has."""
    keys = [column_key(cell) for cell in header]
    name = next((name for name in map(column_key, names) if name in keys), None)
    if name is not None and keys.count(name) > 1:
        raise ShardError(f"The table has {keys.count(name)} columns named {name!r}. Keep one, and rename the others.")
    return None if name is None else keys.index(name)


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    sheet: str = ""
    separator: str = ","
    # The keys that only some of JSON's rows have.
    partial: frozenset[str] = frozenset()

    def has(self, *columns: Column) -> bool:
        return all(find_column(self.cells, names) is not None for names in columns)

    def is_partial(self, names: Column) -> bool:
        at = find_column(self.cells, names)
        return at is not None and self.cells[at] in self.partial

    def refuse_rival_keys(self, names: Column, flag: str) -> None:
        """A key that some rows have must not win over the one that the others use."""
        present = list(dict.fromkeys(column_key(name) for name in names if self.has((name,))))
        if len(present) > 1 and self.is_partial(names):
            raise ShardError(
                f"Some rows have {present[0]!r}, and some {present[1]!r}. Name the one to read with {flag}."
            )


class Table(ABC):
    path: Path

    @abstractmethod
    def heads(self) -> Iterator[Header]:
        """The first lines, of each sheet. One of them is the header, and those above it are titles."""

    @abstractmethod
    def below(self, header: Header) -> Iterator[Row]:
        """The rows that are not empty, with stripped cells. The last cells may be absent."""

    def find_header(self, *columns: Column) -> Header | None:
        """The first line that names all these columns."""
        found: dict[str, Header] = {}
        for head in self.heads():
            if head.sheet not in found and head.has(*columns):
                found[head.sheet] = head
        if len(found) > 1:
            raise ShardError(
                f"{self.path} has these columns on several sheets: {', '.join(found)}. Keep one sheet, "
                "with a column 'split' if they are splits."
            )
        return next(iter(found.values()), None)

    def likely_header(self) -> list[str]:
        """For messages: the names in the first line that is about as full as any."""
        heads = [[cell.strip() for cell in head.cells if cell.strip()] for head in self.heads()]
        most = max(map(len, heads), default=0)
        return next((cells for cells in heads if len(cells) > most / 2), [])

    def records(self, header: Header, *columns: Column) -> Iterator[Row]:
        """The rows below a header, cut down to these columns. An absent cell is empty."""
        positions = [find_column(header.cells, names) for names in columns]
        names = trimmed(header.cells)
        for line, cells in self.below(header):
            if cells != names:
                yield line, [cells[at] if at is not None and at < len(cells) else "" for at in positions]

    def swallowed(self, header: Header, column: Column) -> Iterator[tuple[int, str]]:
        """The lines within a quoted cell that look like rows of their own, each with its cell in this column."""
        return iter(())

    def fault(self, line: int, message: str) -> ShardError:
        return ShardError(f"{self.path}, line {line}: {message}")


def trimmed(cells: Sequence[str]) -> list[str]:
    """Stripped cells, without the empty ones at the end."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept
