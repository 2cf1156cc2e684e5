"""From the cells of a table's label columns to classes.

A row's class follows from its own cells and the options. The other rows are only looked at to refuse a table whose
convention is in doubt.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..classes import UNLABELLED, excerpt
from ..errors import ShardError
from ..names import in_order, is_unknown, number_text, tidied
from ..tables import LABEL_COLUMNS, Column, column_key, find_column
from .base import NEGATIVES, Options

Cells = tuple[str, ...]
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("-1", "0", "false", "no", "n"), False),
}
_USUAL_NEGATIVES = ("0", "-1")
# CelebA's tasks: their attributes, and their classes.
_NAMED_TASKS = {
    "gender": (("Male",), ("female", "male")),
    "hair": (("Black_Hair", "Blond_Hair", "Brown_Hair"), ("black", "blond", "brown")),
}


def flag(value: object) -> bool | None:
    """An attribute's value as yes or no, or None if it is neither."""
    return _FLAGS.get(number_text(str(value)).lower())


@dataclass(frozen=True)
class Task:
    """Classes from yes-or-no attributes: the no and the yes of one, or else the only one that an image has."""

    columns: tuple[int, ...]
    classes: tuple[str, ...]

    @classmethod
    def find(cls, name: str | None, attributes: Sequence[str], where: object) -> "Task":
        """Without a name, all images are unlabelled."""
        if name is None:
            return cls((), (UNLABELLED,))
        keys = [column_key(attribute) for attribute in attributes]
        wanted, classes = _NAMED_TASKS.get(column_key(name), ((name,), ()))
        for attribute in wanted:
            if column_key(attribute) not in keys:
                raise ShardError(
                    f"{where} has no attribute {attribute!r}. "
                    f"Give --task one of: {excerpt(attributes)}. For a column of class names, give --label-column."
                )
        columns = tuple(keys.index(column_key(attribute)) for attribute in wanted)
        return cls(columns, classes or (f"not_{keys[columns[0]]}", keys[columns[0]]))

    def label(self, flags: Sequence[bool]) -> str | None:
        if len(self.columns) <= 1:
            return self.classes[sum(flags)]
        return self.classes[flags.index(True)] if sum(flags) == 1 else None


def is_named_task(name: str | None, columns: Sequence[str]) -> bool:
    """Whether this is one of CelebA's tasks, and the columns have its attributes."""
    attributes, _ = _NAMED_TASKS.get(column_key(name or ""), ((), ()))
    return bool(attributes) and set(map(column_key, attributes)) <= set(map(column_key, columns))


@dataclass(frozen=True)
class Labelling:
    """Reads one column of labels or of findings, or a column of flags for each class or finding."""

    columns: tuple[str, ...]
    options: Options

    @classmethod
    def candidates(cls, options: Options) -> list[list[Column]]:
        """The sets of columns that the options may mean, the best first. A name may have a comma in it."""
        if options.unlabelled:
            return [[]]
        if options.label_column is None:
            return [[(options.task,)], [LABEL_COLUMNS]] if options.task else [[LABEL_COLUMNS]]
        several: list[Column] = [(name,) for name in options.label_column.split(",") if name.strip()]
        return [[(options.label_column,)], several] if several else [[(options.label_column,)]]

    @classmethod
    def of(cls, header: Sequence[str], options: Options) -> "Labelling | None":
        for columns in cls.candidates(options):
            positions = [at for names in columns if (at := find_column(header, names)) is not None]
            if len(positions) == len(columns):
                return cls(tuple(header[at].strip() for at in positions), options)
        return None

    @property
    def lists_findings(self) -> bool:
        return self.options.task is not None and self._task_column() is None

    @property
    def flag_columns(self) -> tuple[str, ...]:
        """The columns that are read as yes or no."""
        return self.columns if len(self.columns) > 1 or self._task_column() is not None else ()

    def classes(self, labels: Sequence[str | None]) -> list[str]:
        if (task := self.options.task) is not None:
            # Where no flag names a column, an attribute is spelt as CelebA's are.
            is_attribute = not (self.options.file_column or self.options.label_column or self.lists_findings)
            name = column_key(task) if is_attribute else task
            return [f"not_{name}", name]
        return list(self.columns) if len(self.columns) > 1 else in_order(filter(None, labels))

    def labels(self, rows: Sequence[Cells], where: object) -> list[str | None]:
        """Each row's class, or None."""
        distinct = list(dict.fromkeys(rows))
        if self.options.unlabelled:
            return [UNLABELLED] * len(rows)
        if self.options.task is not None:
            at = self._task_column()
            classes = self.classes([])
            present = self._listed(distinct, where) if at is None else self._flagged(distinct, at, where)
            found = [None if value is None else classes[value] for value in present]
        elif len(self.columns) > 1:
            found = [self._marked(row, where) for row in distinct]
        else:
            found = self._named(distinct, where)
        by_row = dict(zip(distinct, found, strict=True))
        return [by_row[row] for row in rows]

    def _task_column(self) -> int | None:
        return None if self.options.task is None else find_column(self.columns, (self.options.task,))

    def _named(self, rows: list[Cells], where: object) -> list[str | None]:
        declared = self.options.classes or ()
        cells = {cell for (cell,) in rows}
        labels: list[str | None] = []
        for (cell,) in rows:
            if cell in declared:
                labels.append(cell)
                continue
            parts = _findings(cell, where)
            is_list = "|" in cell or (cell.startswith("[") and cell.endswith("]"))
            # A comma may be part of a name, unless what it separates are labels too.
            if len(parts) > 1 and (is_list or cells.issuperset(parts)):
                raise _several(where, cell)
            label = number_text(tidied("".join(parts) if is_list else cell))
            labels.append(None if is_unknown(label) else label)
        return labels

    def _marked(self, row: Cells, where: object) -> str | None:
        marked = [name for name, cell in zip(self.columns, row, strict=True) if _flag(cell, name, where)]
        if len(marked) > 1:
            raise _several(where, " and ".join(marked))
        return marked[0] if marked else None

    def _flagged(self, rows: list[Cells], at: int, where: object) -> list[bool | None]:
        flags = [_flag(row[at], self.columns[at], where) for row in rows]
        if self.options.negative is None:
            self._refuse_doubtful_negatives(rows, at, where)
        negatives = self.options.negative or _USUAL_NEGATIVES
        spellings = (_spelling(row[at]) for row in rows)
        return [
            value if spelling not in NEGATIVES else False if spelling in negatives else None
            for value, spelling in zip(flags, spellings, strict=True)
        ]

    def _refuse_doubtful_negatives(self, rows: list[Cells], at: int, where: object) -> None:
        """-1 is no, but beside zeros it mostly means uncertain. A blank is unknown, but beside only ticks it is no."""
        own = {_spelling(row[at]) for row in rows}
        anywhere = {_spelling(cell) for row in rows for cell in row if flag(cell) is False}
        if "-1" in own and anywhere != {"-1"}:
            raise ShardError(
                f"In {where}, {self.columns[at]!r} has -1 beside {min(anywhere - {'-1'})}, so -1 may mean no or "
                "uncertain. Declare what means no: --negative 0 leaves out the rows with -1 or an empty cell, as for "
                "CheXpert, and --negative 0,-1 counts -1 as no."
            )
        if {"-1", "blank"} <= own:
            raise ShardError(
                f"In {where}, {self.columns[at]!r} has -1 beside empty cells, so -1 may mean no or uncertain. Declare "
                "what means no: --negative=-1 leaves out the empty cells, and --negative 0,blank the rows with -1."
            )
        if "blank" in own and not anywhere:
            raise ShardError(
                f"In {where}, {self.columns[at]!r} has only ticks and empty cells, which may mean no or not known. "
                "Declare what means no: --negative blank counts them as no, and --negative 0 leaves them out."
            )

    def _listed(self, rows: list[Cells], where: object) -> list[bool | None]:
        task = self.options.task or ""
        if len(self.columns) > 1:
            raise ShardError(f"--task {task} is none of the label columns: {excerpt(self.columns)}. Choose one.")
        wanted = column_key(number_text(task))
        separator = self.options.separator
        present: list[bool | None] = []
        for (cell,) in rows:
            if is_unknown(tidied(cell)):
                is_negative = _spelling(cell) in (self.options.negative or ())
                present.append(False if is_negative else None)
            else:
                parts = _findings(cell, where, separator)
                present.append(wanted in (column_key(number_text(tidied(part))) for part in (cell, *parts)))
        if separator is None:
            _refuse_unsplit(task, {cell: its for (cell,), its in zip(rows, present, strict=True)}, where)
        if not any(present) and self.options.classes is None:
            findings = in_order(part for (cell,) in rows for part in _findings(cell, where, separator))
            raise ShardError(f"No row of {where} has the finding {task!r}. --task takes one of: {excerpt(findings)}.")
        return present


def _spelling(cell: str) -> str:
    """A cell as `--negative` names it."""
    return number_text(cell) if tidied(cell) else "blank"


def _refuse_unsplit(task: str, present: dict[str, bool | None], where: object) -> None:
    """A cell may count as no though the task is a word in it, as `Effusion` is in `Pleural Effusion`.

    That is believed only if the table shows how it separates findings, and no other finding is a word in that one.
    """
    findings = {cell: _findings(cell, where) for cell in present}
    shows_lists = any(len(parts) > 1 or cell.startswith("[") for cell, parts in findings.items())
    known = {_words(part) for parts in findings.values() for part in parts} - {_words(task)}
    for cell in (cell for cell, is_present in present.items() if is_present is False):
        for words in (words for words in map(_words, findings[cell]) if _words(task) in words):
            if not shows_lists or any(other in words for other in known - {words}):
                raise ShardError(
                    f"In {where}, {task!r} is a word of the cell {cell!r:.80}, which may hold several findings. "
                    "Declare what stands between two, as with --separator ' '. If it is one, give --separator '|'."
                )


def _words(text: str) -> str:
    words = re.findall(r"[^_\W]+", column_key(tidied(text)))
    return f" {' '.join(words)} "


def _findings(cell: str, where: object, declared: str | None = None) -> list[str]:
    """The parts of `a|b`, `a; b`, `['a', 'b']` or `3 17`, or those between the `declared` separators."""
    if re.match(r"""\[?\{\s*["']""", cell):
        raise ShardError(
            f"{where} has JSON within a label ({cell:.60}). Export the whole table as JSON, give that with --labels, "
            "and name the field with --label-column."
        )
    if number_text(cell).lstrip("-").isdecimal():
        return [cell]
    separator = r"\|" if "|" in cell else r"\s" if re.fullmatch(r"[\d\s]+", cell) else "[;,]"
    if declared is not None:
        separator = rf"\||{re.escape(declared)}"  # A typed list's items are joined by bars.
    return [name for part in re.split(separator, cell.strip("[]")) if (name := part.strip().strip("'\""))]


def _flag(cell: str, column: str, where: object) -> bool | None:
    if is_unknown(tidied(cell)):
        return None
    if (value := flag(cell)) is None:
        raise ShardError(
            f"{column} in {where} holds {cell!r:.40}, where it needs 1 or 0. For a column of class names, "
            "give it alone with --label-column, and any further ones with --by."
        )
    return value


def _several(where: object, findings: str) -> ShardError:
    return ShardError(
        f"{where} gives an image several findings ({findings:.80}), and an image has one class. "
        "Choose one with --task FINDING, which makes the classes not_FINDING and FINDING."
    )
