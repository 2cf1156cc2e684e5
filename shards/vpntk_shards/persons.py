"""Whose image is whose."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from .classes import excerpt
from .errors import ShardError
from .images import Converted
from .matching import FileNames
from .names import folded, is_unknown, number_text, tidied
from .tables import FILE_COLUMNS, PERSON_COLUMNS, TextTable, open_table

PERSON_IDS = ("exact", "loose")
# A whole number as a spreadsheet or a data frame writes it: `1,204` or `7.0`.
_FORMATTED_NUMBER = re.compile(r"\+?(\d+|[1-9]\d{0,2}(?:[ ,']\d{3})+)(?:[.,]00?)?")
_THOUSANDS = re.compile(r"(?<=\d)[ ,.'](?=\d{3}(?!\d))")


def person_key(text: str) -> str:
    """A person's id as it looks, without a number's formatting. Empty if the text names nobody."""
    key = tidied(unicodedata.normalize("NFKC", text))
    if is_unknown(folded(key)):
        return ""
    number = _FORMATTED_NUMBER.fullmatch(key)
    return re.sub(r"\D", "", number[1]) if number else key


class PersonIds:
    """Settles ids that differ only in leading zeros, letter case or full stops, such as `007` and `7`.

    Taking one person for two doubles what they add. Taking two for one lets either change the other's weight.
    Both pass the sensitivity, so such a pair is refused unless `--person-ids` declares which it is.
    """

    def __init__(self, declared: str | None) -> None:
        self._declared = declared
        self._persons: dict[str, str] = {}
        self._spellings: dict[str, str] = {}

    def person(self, key: str) -> str:
        """The person with this `person_key`."""
        if self._declared == "exact":
            return key
        if key not in self._persons:
            person = self._persons[key] = _loosened(key)
            if self._spellings.setdefault(person, key) != key and self._declared is None:
                raise ShardError(
                    f"The ids {self._spellings[person]!r} and {key!r} may be one person or two. Declare which: "
                    "--person-ids loose makes such ids one person, and --person-ids exact keeps them apart."
                )
        return self._persons[key]


def _loosened(key: str) -> str:
    key = tidied(folded(key))
    whole = number_text(_THOUSANDS.sub("", key))
    return (whole.lstrip("0") or "0") if whole.isdecimal() else key


def read_persons(
    path: Path,
    files: FileNames,
    file_column: str | None = None,
    person_column: str | None = None,
    path_prefix: str | None = None,
) -> list[str]:
    """The `person_key` of each of the files, from a table that may list other images too."""
    table = open_table(path)
    columns = (
        (file_column, *FILE_COLUMNS) if file_column else FILE_COLUMNS,
        (person_column,) if person_column else PERSON_COLUMNS,
    )
    if header := table.find_header(*columns):
        header.refuse_rival_keys(columns[0], "--file-column")
        header.refuse_rival_keys(columns[1], "--person-column")
        rows = list(table.records(header, *columns))
    else:
        rows = list(table.pairs()) if isinstance(table, TextTable) and person_column is None else []
    if not rows:
        raise ShardError(
            f"{path} has no rows under the columns {columns[0][0]!r} and {columns[1][0]!r}. Name them with "
            f"--file-column and --person-column. It has: {excerpt(table.likely_header())}."
        )
    persons = [""] * len(files.names)
    positions = files.match([file for _, (file, _) in rows], prefix=path_prefix)
    for (line, (file, cell)), position in zip(rows, positions, strict=True):
        if position is not None:
            person = person_key(cell)
            if persons[position] not in ("", person):
                raise table.fault(line, f"{file!r} is given a second person, {cell!r}. Keep one row for each image.")
            persons[position] = person
    if "" in persons:
        raise ShardError(
            f"{path} gives no person for {persons.count(''):,} of the images, such as "
            f"{files.names[persons.index('')]!r}. It needs the columns 'file' and 'person', and a row for every image."
        )
    return persons


def persons_in_names(pattern: re.Pattern[str], names: Sequence[str]) -> list[str]:
    """The `person_key` of each image: what the pattern's first group finds in its path, or else all that it finds."""
    persons = []
    for name in names:
        match = pattern.search(name)
        if match is None or not (person := person_key(match[min(pattern.groups, 1)] or "")):
            raise ShardError(f"--person-pattern finds no person in {name!r}. Widen the pattern, or --exclude the file.")
        persons.append(person)
    return persons


class Owners:
    """Each image's person, as it is read: from a table if there is one, and otherwise from DICOM's `PatientID`."""

    def __init__(self, listed: Sequence[str] | None, no_persons: bool, person_ids: str | None = None) -> None:
        self._listed = listed
        self._no_persons = no_persons
        self._ids = PersonIds(person_ids)
        # An image with a patient, under True, and one without.
        self._examples: dict[bool, str] = {}
        # For each picture: the name, the person, the label and the stored pixels' hash of its first copy.
        self._first: dict[int, tuple[str, str, int, int]] = {}

    @property
    def are_known(self) -> bool:
        return self._listed is not None or True in self._examples

    def of(self, row: int, name: str, image: Converted) -> str:
        """The person, or an empty text."""
        if self._listed is not None:
            return self._ids.person(self._listed[row])
        if self._no_persons or image.fault is not None:
            return ""
        person = image.patient and self._ids.person(person_key(image.patient))
        self._examples.setdefault(bool(person), name)
        if len(self._examples) == 2:
            raise ShardError(
                f"{self._examples[True]!r} has a DICOM PatientID, and {self._examples[False]!r} has none. Give every "
                "image's person with --person-column or --persons, or protect single images with --no-persons."
            )
        return person

    def is_copy(self, name: str, image: Converted, person: str, label: int) -> bool:
        """Whether this picture was asked about before.

        Copies must agree in all that is packed. Otherwise, removing the one that is kept would put a different
        sample in its place, which is a replacement and not a removal.
        """
        if image.fault is not None:
            return False
        if image.content not in self._first:
            self._first[image.content] = name, person, label, image.stored
            return False
        first, *its = self._first[image.content]
        differences = ("under two persons", "in two classes", "shown in two ways")
        for difference, theirs, ours in zip(differences, its, (person, label, image.stored), strict=True):
            if theirs != ours:
                raise ShardError(
                    f"{first!r} and {name!r} are the same picture {difference}, so --copies-as-one cannot make them "
                    "one unit. Correct the wrong one, or leave it out with --exclude. Without --copies-as-one, "
                    "the report lists all copies."
                )
        return True
