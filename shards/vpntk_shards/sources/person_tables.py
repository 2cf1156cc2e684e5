"""Persons that are not in a source's own rows: from a pattern, a table that is given, or one beside the images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import ShardError
from ..files import Listing
from ..matching import FileNames
from ..persons import (
    is_person_column,
    person_column_in,
    persons_in_names,
    persons_in_table,
    refuse_flags_as_persons,
    require_all,
)
from ..tables import FILE_COLUMNS, Table, find_column, open_table
from ..tables.grids import json_fields
from . import advice
from .base import Options, Source

# If none of this many tables names persons, the others are not opened.
_MOST_OPENED = 20


def with_persons(source: Source, listing: Listing, options: Options) -> Source:
    """Without any of these, a person may still come from DICOM's `PatientID` or from the image's path."""
    if options.person_pattern is not None:
        return replace(source, persons=persons_in_names(options.person_pattern, source.names))
    if source.persons is not None or options.no_persons:
        return source
    if options.persons is not None:
        files = FileNames(source.names, listing.root.absolute().name)
        columns = options.file_column, options.person_column
        persons = persons_in_table(open_table(options.persons), files, *columns, options.path_prefix)
        return replace(source, persons=require_all(persons, source.names, options.persons))
    try:
        return replace(source, persons=_beside(source, listing, options))
    except ShardError as error:
        if options.person_column is not None:
            raise
        fix = (
            "Give every image's person with --persons or --person-pattern, or protect single images with --no-persons."
        )
        return replace(source, unread_persons=f"The source names persons, and they cannot be read. {error} {fix}")


def _beside(source: Source, listing: Listing, options: Options) -> list[str] | None:
    sidecars = {name: None for name in advice.annotations_in(listing) if name.lower().endswith(".json")}
    for name in list(sidecars)[:_MOST_OPENED]:
        for field in filter(is_person_column, json_fields(listing.root / name)):
            raise ShardError(f"{listing.root / name} has the field {field!r}, and such files are not read.")
    paths = [listing.root / name for name in listing.tables() if name not in sidecars]
    paths = [path for path in dict.fromkeys([*filter(None, [options.labels]), *paths]) if path not in source.tables]
    if not any(_column_of_persons(path, options) for path in paths[:_MOST_OPENED]):
        if options.person_column is not None:
            raise ShardError(
                f"Neither the source nor a table in it has a column {options.person_column!r}. "
                "Correct --person-column, or give its table with --persons."
            )
        return None
    found: dict[str, str] = {}
    for table, column in filter(None, (_column_of_persons(path, options) for path in paths)):
        folder = _folder_of_images(table.path, listing)
        names = [name for name in source.names if name.startswith(folder)]
        files = FileNames([name.removeprefix(folder) for name in names], (listing.root.absolute() / folder).name)
        persons = persons_in_table(table, files, options.file_column, column, options.path_prefix) if names else []
        if options.person_column is None and any(persons):
            refuse_flags_as_persons(column, persons, table.path)
        for name, person in zip(names, persons, strict=True):
            if person and found.setdefault(name, person) != person:
                raise ShardError(f"{table.path} gives {name!r} another person than an earlier table does.")
    return require_all([found.get(name, "") for name in source.names], source.names, f"The table in {listing.root}")


def _column_of_persons(path: Path, options: Options) -> tuple[Table, str] | None:
    try:
        table = open_table(path)
        header = table.find_header(FILE_COLUMNS)
        columns: Sequence[str] = header.cells if header else table.likely_header()
    except ShardError:  # A stray file need not be a table.
        return None
    if (wanted := options.person_column) is not None:
        return None if find_column(columns, (wanted,)) is None else (table, wanted)
    return (table, column) if (column := person_column_in(columns, path)) else None


def _folder_of_images(table: Path, listing: Listing) -> str:
    """A table that lies among images speaks of those alone."""
    if not table.parent.is_relative_to(listing.root):
        return ""
    folder = f"{table.parent.relative_to(listing.root).as_posix()}/"
    return folder if folder != "./" and any(name.startswith(folder) for name in listing.images) else ""
