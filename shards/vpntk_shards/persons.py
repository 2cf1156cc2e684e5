"""Whose image is whose."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from .classes import excerpt
from .errors import ShardError
from .matching import FileNames
from .names import folded, is_unknown, number_text, tidied
from .tables import FILE_COLUMNS, PERSON_COLUMNS, Table, TextTable, column_key, find_column

PERSON_IDS = ("exact", "loose")
# A whole number as a spreadsheet or a data frame writes it: `1,204` or `7.0`.
_FORMATTED_NUMBER = re.compile(r"\+?(\d+|[1-9]\d{0,2}(?:[ ,']\d{3})+)(?:[.,]00?)?")
_THOUSANDS = re.compile(r"(?<=\d)[ ,.'](?=\d{3}(?!\d))")
_PERSON = "patient|subject|subj|participant|person"
# As `column_key` spells it: `anon_patient_id`, `patientid`, `patient_no.`, `meta.subject` or `mrn`.
_PERSON_COLUMN = re.compile(
    rf"(?:.*[_.])?(?:{_PERSON}|individual|donor|pat|pt|case|user)[_.]?"
    r"(?:id|ids|uid|uuid|identifier|no\.?|nr\.?|num|number|#|code|key|name)"
    rf"|(?:.*\.|id_)?(?:{_PERSON}|pid)|(?:.*[_.])?(?:mrn|medical_record_number|nhs_number|hospital_number)"
)
# These may as well be the name of a class, over its flags.
_BARE_WORD = re.compile(rf"{_PERSON}|identity")
_FLAG_CELLS = frozenset({"", "0", "1", "-1", "true", "false", "yes", "no"})
# `patient00012`, `Subject_A7` or `sub-01` anywhere in a path, and folders such as `case_12` or `P0042`.
_PERSON_IN_PATH = re.compile(
    rf"(?<![a-z])(?:(?:{_PERSON}|mrn)(?:[ _-]?id)?(?:\d+|[ _-][a-z]*\d[a-z\d]*)|sub-[a-z]*\d+)"
    r"|(?<![^/])(?:case|pat|p(?=[_-]?\d{3}))[ _-]?\d+(?=/)",
    re.IGNORECASE,
)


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
            person = self._persons[key] = loosened(key)
            if self._spellings.setdefault(person, key) != key and self._declared is None:
                raise ShardError(
                    f"The ids {self._spellings[person]!r} and {key!r} may be one person or two. Declare which: "
                    "--person-ids loose makes such ids one person, and --person-ids exact keeps them apart."
                )
        return self._persons[key]


def loosened(key: str) -> str:
    key = tidied(folded(key))
    whole = number_text(_THOUSANDS.sub("", key))
    return (whole.lstrip("0") or "0") if whole.isdecimal() else key


def is_person_column(name: str) -> bool:
    return column_key(name) in PERSON_COLUMNS or _PERSON_COLUMN.fullmatch(column_key(name)) is not None


def person_column_in(columns: Sequence[str], where: object, labels: Collection[str] = ()) -> str | None:
    """The column whose name plainly says that it holds persons, other than those that are read as flags of `labels`."""
    columns = [name.strip() for name in columns if name.strip() not in labels]
    if (at := find_column(columns, PERSON_COLUMNS)) is not None:
        return columns[at]
    found = list(filter(is_person_column, columns))
    if len(found) > 1:
        raise ShardError(
            f"In {where}, both {found[0]!r} and {found[1]!r} seem to name persons. Choose one with --person-column, "
            "or neither with --no-persons."
        )
    return next(iter(found), None)


def refuse_flags_as_persons(column: str, cells: Iterable[str], where: object) -> None:
    if _BARE_WORD.fullmatch(column_key(column)) and all(number_text(cell).lower() in _FLAG_CELLS for cell in cells):
        raise ShardError(
            f"In {where}, the column {column!r} holds only flags such as 0 and 1, so it may be a class and not the "
            f"persons' ids. If it is a class, give --no-persons. If it holds ids, give --person-column {column}."
        )


def person_named_in(path: str) -> str:
    """The `person_key` that a path plainly gives, or an empty text."""
    match = _PERSON_IN_PATH.search(path)
    return person_key(match[0]) if match else ""


def persons_in_table(
    table: Table,
    files: FileNames,
    file_column: str | None = None,
    person_column: str | None = None,
    path_prefix: str | None = None,
) -> list[str]:
    """The `person_key` of each of the files, or an empty text. The table may list other images too."""
    file_names = (file_column, *FILE_COLUMNS) if file_column else FILE_COLUMNS
    header = table.find_header(file_names, *([(person_column,)] if person_column else []))
    column = person_column or (header and person_column_in(header.cells, table.path))
    if header and column:
        header.refuse_rival_keys(file_names, "--file-column")
        header.refuse_rival_keys((column,) if person_column else PERSON_COLUMNS, "--person-column")
        rows = list(table.records(header, file_names, (column,)))
    else:
        rows = list(table.pairs()) if isinstance(table, TextTable) and person_column is None else []
    if not rows:
        raise ShardError(
            f"{table.path} has no rows under the columns {file_names[0]!r} and {column or 'person'!r}. Name them with "
            f"--file-column and --person-column. It has: {excerpt(table.likely_header())}."
        )
    persons = [""] * len(files.names)
    groups = files.groups([file for _, (file, _) in rows], prefix=path_prefix)
    for (line, (file, cell)), positions in zip(rows, groups, strict=True):
        for position in positions:
            person = person_key(cell)
            if persons[position] not in ("", person):
                raise table.fault(line, f"{file!r} is given a second person, {cell!r}. Keep one row for each image.")
            persons[position] = person
    return persons


def require_all(persons: list[str], names: Sequence[str], where: object) -> list[str]:
    if "" in persons:
        raise ShardError(
            f"{where} gives no person for {persons.count(''):,} of the images, such as {names[persons.index('')]!r}. "
            "It needs a row with a file and a person for every image."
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
