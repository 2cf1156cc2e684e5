"""From a source's labels to classes and their indices.

With `--by`, a class is a label together with a value of each further column, and its name says so:
`benign; site=A; age=under 40`. The names are all that a release, a model or a synthetic set needs to know of it.
"""

import csv
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

from .errors import ShardError
from .limits import check_class_count
from .names import folded, in_order, is_unknown, number_text, tidied

# The one class of images without labels.
UNLABELLED = "unlabelled"
LABEL = "label"
# The value of an empty cell under `--by`.
UNKNOWN = "unknown"
_KEY = re.compile(r"(?:^|; )(\w+)=")
# `52`, `52.5`, `52,5`, or DICOM's `052Y`. A comma before three digits could as well separate thousands.
_QUANTITY = re.compile(r"[+-]?(\d+,\d\d?|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)(?=y?$)", re.IGNORECASE)


class ClassNames:
    """Finds a label among names: as it is, in any letter case that is unambiguous, or as the same number."""

    def __init__(self, names: Sequence[str]) -> None:
        spellings = Counter(map(folded, names))
        self._count = len(names)
        self._exact = {name: index for index, name in enumerate(names)}
        self._loose = {folded(name): index for index, name in enumerate(names) if spellings[folded(name)] == 1}
        self._numbers = {number_text(name): index for index, name in enumerate(names)}
        self._has_numbers = any(map(str.isdecimal, self._numbers))

    def by_name(self, label: str) -> int | None:
        return self._exact.get(label, self._loose.get(folded(label), self._numbers.get(label)))

    def by_position(self, label: str) -> int | None:
        """A number is a position, unless some class is named by a number."""
        is_position = not self._has_numbers and re.fullmatch(r"0|[1-9][0-9]{0,8}", label)
        return int(label) if is_position and int(label) < self._count else None


def class_indices(labels: Sequence[str], classes: Sequence[str]) -> list[int]:
    """The index in `classes` of each label. Labels are names or positions, and a mixture is refused."""
    names = ClassNames(classes)
    distinct = dict.fromkeys(labels)
    are_numbers = all(map(str.isdecimal, distinct))
    indices = {}
    for label in distinct:
        index = names.by_name(label)
        if index is None and are_numbers:
            index = names.by_position(label)
        if index is None:
            raise ShardError(
                f"The source has the label {label!r}, which is not among the classes ({excerpt(classes)}). "
                "Add it to --classes, or take its images out of the source."
            )
        indices[label] = index
    return [indices[label] for label in labels]


def refuse_two_spellings(names: Sequence[str], where: object, flag: str = "--classes") -> None:
    first: dict[str, str] = {}
    for name in names:
        if first.setdefault(folded(name), name) != name:
            raise ShardError(
                f"{where} has the labels {first[folded(name)]!r} and {name!r}. "
                f"Give {flag} with one spelling to merge them, or with both to keep them apart."
            )


def excerpt(names: Sequence[str], most: int = 50) -> str:
    return ", ".join(names[:most]) + (", …" if len(names) > most else "")


@dataclass(frozen=True)
class Condition:
    """A further column by which the classes are divided."""

    column: str
    # The declared values, or the names of the bins. Without any, they are taken from the private data.
    values: tuple[str, ...] = ()
    # Each is the lowest number of a bin.
    edges: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """`site`, `site=A,B` or `age:40,65`. After a colon, words are values too, but for a last `unknown`."""
        column, sign, listed, *_ = [*re.split("([:=])", text, maxsplit=1), "", ""]
        items = [tidied(item) for item in next(csv.reader([tidied(listed)], skipinitialspace=True))]
        if not re.search(r"\w", column) or (sign and not items) or "" in items or len(set(items)) < len(items):
            raise ShardError(
                f"--by {text} is not understood. Give a column, as in --by site; its values, each once, as in "
                "--by site=A,B; or the edges of its bins, as in --by age:40,65."
            )
        unknown = [UNKNOWN] if items[-1:] == [UNKNOWN] else []
        edges = [edge for item in items if (edge := _quantity(item)) is not None]
        if sign != ":" or not edges or len(edges) + len(unknown) < len(items):
            return cls(column.strip(), tuple(items))
        items = items[: len(edges)]
        if edges != sorted(set(edges)):
            raise ShardError(f"The edges of --by {text} must ascend. For values, write --by {column}={listed}.")
        between = (f"{low} to under {high}" for low, high in pairwise(items))
        return cls(column.strip(), (f"under {items[0]}", *between, f"{items[-1]} and over", *unknown), tuple(edges))

    @property
    def key(self) -> str:
        """Its name within a class's name, and in a synthetic set."""
        return re.sub(r"\W+", "_", self.column).strip("_")

    def value(self, cell: str) -> str:
        """The value or bin of one cell. For an empty one it is `unknown` or, if that is not declared, empty."""
        text = tidied(cell)
        if text in self.values and not self.edges:
            return text
        if is_unknown(text) or (self.edges and folded(text) == UNKNOWN):
            at = self._names.by_name(UNKNOWN)
            return "" if at is None else self.values[at]
        if self.edges:
            if (number := _quantity(text)) is None:
                raise ShardError(
                    f"The column {self.column!r} holds {cell!r:.40}, where its bins need a number. Correct or empty it."
                )
            return self.values[bisect_right(self.edges, number)]
        if not self.values:
            return number_text(text)
        if (index := self._names.by_name(number_text(text))) is None:
            raise ShardError(
                f"The column {self.column!r} holds {cell!r:.40}, which is not among its values "
                f"({excerpt(self.values)}). Add it to --by, or correct the cell."
            )
        return self.values[index]

    @cached_property
    def _names(self) -> ClassNames:
        return ClassNames(self.values)


def conditions_of(by: Sequence[Condition], cells: Sequence[str]) -> tuple[str, ...]:
    """One row's value for each condition."""
    return tuple(condition.value(cell) for condition, cell in zip(by, cells, strict=True))


def joint_classes(
    labels: Sequence[str], by: Sequence[Condition], conditions: Sequence[tuple[str, ...]]
) -> dict[tuple[str, ...], str]:
    """The name of every combination of a label and the conditions' values, also of those without an image."""
    columns = [labels]
    for at, condition in enumerate(by):
        columns.append(condition.values or in_order(row[at] for row in conditions))
        if not condition.values:
            refuse_two_spellings(columns[-1], f"The column {condition.column!r}", f"--by {condition.column}=…")
    for text in (text for column in columns for text in column if _KEY.search(text)):
        raise ShardError(f"{text!r} cannot be part of a class with --by, as it reads like a column. Rename it.")
    check_class_count(math.prod(map(len, columns)))
    names = {}
    for label, *values in product(*columns):
        parts = [] if list(labels) == [UNLABELLED] else [label]
        parts += [f"{condition.key}={value}" for condition, value in zip(by, values, strict=True)]
        names[label, *values] = "; ".join(parts)
    return names


def class_columns(classes: Sequence[str]) -> dict[str, list[str]]:
    """The columns of joint classes, each with a value for every class: `label` if there is one, then those of `--by`.

    Ordinary classes have none.
    """
    rows = []
    for name in classes:
        label, *parts = _KEY.split(name)
        rows.append(({LABEL: label} if label else {}) | dict(zip(parts[::2], parts[1::2], strict=True)))
    if not rows or list(rows[0]) == [LABEL] or any(list(row) != list(rows[0]) for row in rows):
        return {}
    return {key: [row[key] for row in rows] for key in rows[0]}


def _quantity(text: str) -> float | None:
    match = _QUANTITY.match(folded(text).replace("−", "-"))
    return None if match is None else float(match[0].replace(",", "."))
