"""Whose image is whose, and the weights that follow from it."""

import re
from collections.abc import Sequence
from pathlib import Path

from .classes import excerpt
from .errors import ShardError
from .images import Converted
from .matching import FileNames
from .names import folded, is_unknown, number_text, tidied
from .tables import FILE_COLUMNS, PERSON_COLUMNS, TextTable, open_table

_THOUSANDS = re.compile(r"(?<=\d)[ ,.'](?=\d{3}(?!\d))")


def person_key(text: str) -> str:
    """One spelling of a person's name or number. Empty if the text names nobody.

    Taking two persons for one costs a little accuracy. Taking one for two would break that person's guarantee.
    """
    key = tidied(folded(text))
    if is_unknown(key):
        return ""
    whole = number_text(_THOUSANDS.sub("", key))
    return (whole.lstrip("0") or "0") if whole.isdecimal() else key


def read_persons(
    path: Path, names: Sequence[str], file_column: str | None = None, person_column: str | None = None, folder: str = ""
) -> list[str]:
    """The person of each named image, from a table that may list other images too."""
    table = open_table(path)
    columns = (
        (file_column, *FILE_COLUMNS) if file_column else FILE_COLUMNS,
        (person_column,) if person_column else PERSON_COLUMNS,
    )
    if header := table.find_header(*columns):
        rows = list(table.records(header, *columns))
    else:
        rows = list(table.pairs()) if isinstance(table, TextTable) and person_column is None else []
    if not rows:
        raise ShardError(
            f"{path} has no rows under the columns {columns[0][0]!r} and {columns[1][0]!r}. Name them with "
            f"--file-column and --person-column. It has: {excerpt(table.likely_header())}."
        )
    persons = [""] * len(names)
    positions = FileNames(names).match([file for _, (file, _) in rows], folder=folder)
    for (line, (file, cell)), position in zip(rows, positions, strict=True):
        if position is not None:
            person = person_key(cell)
            if persons[position] not in ("", person):
                raise table.fault(line, f"{file!r} is given a second person, {cell!r}. Keep one row for each image.")
            persons[position] = person
    if "" in persons:
        raise ShardError(
            f"{path} gives no person for {persons.count(''):,} of the images, such as {names[persons.index('')]!r}. "
            "It needs the columns 'file' and 'person', and a row for every image."
        )
    return persons


class Owners:
    """Each image's person, as it is read: from a table if there is one, and otherwise from DICOM's `PatientID`."""

    def __init__(self, listed: Sequence[str] | None, no_persons: bool) -> None:
        self._listed, self._no_persons = listed, no_persons
        # An image with a patient, under True, and one without.
        self._examples: dict[bool, str] = {}
        self._first: dict[int, tuple[str, str]] = {}

    @property
    def are_known(self) -> bool:
        return self._listed is not None or True in self._examples

    def of(self, row: int, name: str, image: Converted) -> str:
        """The person, or an empty text."""
        if self._listed is not None:
            return self._listed[row]
        if self._no_persons or image.fault is not None:
            return ""
        person = person_key(image.patient)
        self._examples.setdefault(bool(person), name)
        if len(self._examples) == 2:
            raise ShardError(
                f"{self._examples[True]!r} has a DICOM PatientID, and {self._examples[False]!r} has none. Give every "
                "image's person with --person-column or --persons, or protect single images with --no-persons."
            )
        return person

    def is_copy(self, name: str, image: Converted, person: str) -> bool:
        """Whether this picture was asked about before."""
        if image.fault is not None:
            return False
        if image.content not in self._first:
            self._first[image.content] = name, person
            return False
        first, owner = self._first[image.content]
        if owner != person:  # Dropping either copy would make one person's weights depend on the other's presence.
            raise ShardError(
                f"{first!r} and {name!r} are the same picture under two persons, so --copies-as-one cannot make "
                "them one unit. Give them one person, or remove the wrong one."
            )
        return True
