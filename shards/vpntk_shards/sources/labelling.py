"""From the cells of a table's label columns to classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..classes import excerpt
from ..errors import ShardError
from ..names import folded, in_order, is_unknown, number_text, tidied
from ..tables import LABEL_COLUMNS, Column, column_key, find_column
from .base import Options
from .tasks import flag


@dataclass(frozen=True)
class Labelling:
    """Reads one column of labels or of findings, or a column of flags for each class or finding."""

    columns: tuple[str, ...]
    options: Options

    @classmethod
    def candidates(cls, options: Options) -> list[list[Column]]:
        """The sets of columns that the options may mean, the best first. A name may have a comma in it."""
        if options.label_column is None:
            return [[(options.task,)], [LABEL_COLUMNS]] if options.task else [[LABEL_COLUMNS]]
        return [[(options.label_column,)], [(name,) for name in options.label_column.split(",") if name.strip()]]

    @classmethod
    def of(cls, header: Sequence[str], options: Options) -> "Labelling | None":
        for columns in cls.candidates(options):
            positions = [at for names in columns if (at := find_column(header, names)) is not None]
            if columns and len(positions) == len(columns):
                return cls(tuple(header[at].strip() for at in positions), options)
        return None

    def classes(self, labels: Sequence[str | None]) -> list[str]:
        if (task := self.options.task) is not None:
            # Where no flag names a column, an attribute is spelt as CelebA's are.
            is_attribute = not (self.options.file_column or self.options.label_column or self.lists_findings)
            name = column_key(task) if is_attribute else task
            return [f"not_{name}", name]
        return list(self.columns) if len(self.columns) > 1 else in_order(filter(None, labels))

    def labels(self, rows: Sequence[tuple[str, ...]], where: object) -> list[str | None]:
        """Each row's class, or None. All rows of the table are needed, since together they show its convention."""
        distinct = list(dict.fromkeys(rows))
        if self.options.task is None:
            found = self._one_hot(distinct, where) if len(self.columns) > 1 else self._plain(distinct, where)
        else:
            at, classes = self._task_column(), self.classes([])
            present = self._listed(distinct, where) if at is None else self._flagged(distinct, at, where)
            found = [None if value is None else classes[value] for value in present]
        by_row = dict(zip(distinct, found, strict=True))
        return [by_row[row] for row in rows]

    @property
    def lists_findings(self) -> bool:
        return self.options.task is not None and self._task_column() is None

    def _task_column(self) -> int | None:
        return find_column(self.columns, (self.options.task or "",))

    def _plain(self, rows: list[tuple[str, ...]], where: object) -> list[str | None]:
        declared, cells = self.options.classes or (), {cell for (cell,) in rows}
        labels: list[str | None] = []
        for (cell,) in rows:
            parts = _findings(cell)
            is_list = "|" in cell or (cell.startswith("[") and cell.endswith("]"))
            # A comma may be part of a name, unless what it separates are labels too.
            if cell not in declared and len(parts) > 1 and (is_list or cells.issuperset(parts)):
                raise _several(where, cell)
            label = number_text(tidied("".join(parts) if is_list else cell))
            labels.append(cell if cell in declared else None if is_unknown(label) else label)
        return labels

    def _one_hot(self, rows: list[tuple[str, ...]], where: object) -> list[str | None]:
        labels: list[str | None] = []
        for row in rows:
            marked = [name for name, cell in zip(self.columns, row, strict=True) if _flag(cell, name, where)]
            if len(marked) > 1:
                raise _several(where, " and ".join(marked))
            labels.append(marked[0] if marked else None)
        return labels

    def _flagged(self, rows: list[tuple[str, ...]], at: int, where: object) -> list[bool | None]:
        """Among ones and zeros, -1 is uncertain and a blank unknown. Where either is the only other value, it is no."""
        spellings = {"" if is_unknown(cell) else number_text(cell) for row in rows for cell in row if not flag(cell)}
        present: list[bool | None] = []
        for row in rows:
            value = _flag(row[at], self.columns[at], where)
            if spellings == {""} and not row[at]:
                value = False
            elif number_text(row[at]) == "-1" and spellings != {"-1"}:
                value = None
            present.append(value)
        return present

    def _listed(self, rows: list[tuple[str, ...]], where: object) -> list[bool | None]:
        task = self.options.task or ""
        if len(self.columns) > 1:
            raise ShardError(f"--task {task} is none of the label columns: {excerpt(self.columns)}. Choose one.")
        wanted = column_key(number_text(task))
        present = [
            None
            if is_unknown(tidied(cell))
            else wanted in (column_key(number_text(tidied(part))) for part in (cell, *_findings(cell)))
            for (cell,) in rows
        ]
        if not any(present) and self.options.classes is None:
            findings = in_order(part for (cell,) in rows for part in _findings(cell))
            raise ShardError(f"No row of {where} has the finding {task!r}. --task takes one of: {excerpt(findings)}.")
        return present


def refuse_two_spellings(classes: Sequence[str], where: object) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if first.setdefault(folded(name), name) != name:
            raise ShardError(
                f"{where} has the labels {first[folded(name)]!r} and {name!r}. "
                "Give --classes with one spelling to merge them, or with both to keep them apart."
            )


def _findings(cell: str) -> list[str]:
    """The parts of `a|b`, `a; b`, `['a', 'b']` or `3 17`."""
    if number_text(cell).lstrip("-").isdecimal():
        return [cell]
    separator = r"\|" if "|" in cell else r"\s" if re.fullmatch(r"[\d\s]+", cell) else "[;,]"
    return [name for part in re.split(separator, cell.strip("[]")) if (name := part.strip().strip("'\""))]


def _flag(cell: str, column: str, where: object) -> bool | None:
    if is_unknown(cell):
        return None
    if (value := flag(cell)) is None:
        raise ShardError(
            f"{column} in {where} holds {cell!r:.40}, where it needs 1 or 0. For a column of class names, "
            "give it alone with --label-column."
        )
    return value


def _several(where: object, findings: str) -> ShardError:
    return ShardError(
        f"{where} gives an image several findings ({findings:.80}), and an image has one class. "
        "Choose one with --task FINDING, which makes the classes not_FINDING and FINDING."
    )
