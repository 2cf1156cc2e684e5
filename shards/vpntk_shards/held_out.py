"""How to pack the test images that go with a training source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from .errors import ShardError
from .files import list_folder
from .sources import Options, kind_of, open_source
from .sources.base import COLUMN_OPTIONS, NothingToPackError

_ALWAYS = ("range", "bands", "grey", "min_readable", "no_persons")


def options_for_test(
    source: str | Path,
    test: str | Path | None,
    test_labels: str | Path | None,
    options: Mapping[str, Any],
    classes: Sequence[str],
) -> dict[str, Any] | None:
    """`pack`'s keywords for the test images, or None if `test` is None and the source has no test split.

    Args:
        source: The training source, which may be packed if `test` is given.
        test: The test images, not yet packed. None stands for the source's own test split.
        test_labels: Their table, if they have one of their own.
        options: The keywords with which the source was packed.
        classes: The training set's classes.
    """
    if test is None and options.get("split") == "test":
        return None
    train, images = (Path(path).expanduser() for path in (source, test or source))
    same = images.resolve() == train.resolve()
    chosen = {name: options[name] for name in (*_ALWAYS, *COLUMN_OPTIONS, "task", "labels") if name in options}
    if test_labels is not None:
        chosen["labels"] = test_labels
    elif not same and images.is_dir():
        # A table is not tried on another folder, where the same file names may stand for other images.
        kind, _ = kind_of(images, _options({**chosen, "labels": None}))
        if kind in ("table", "folders"):
            chosen["labels"] = None
        if kind == "folders":
            chosen |= dict.fromkeys((*COLUMN_OPTIONS, "task"))
    chosen["classes"] = None if chosen.get("task") else list(classes)
    with_persons = chosen | {name: options.get(name) for name in ("persons", "file_column", "person_column")}
    if options.get("persons") is not None:
        chosen["person_column"] = None
        if chosen.get("labels") is None and chosen.get("label_column") is None:
            chosen["file_column"] = None
    try:
        names = open_source(images, _options({**chosen, "split": "test"})).names
        split = "test"
    except NothingToPackError:
        if test is None:
            return None
        names, split = open_source(images, _options(chosen)).names, None
    # The table of persons serves if it covers the test images, and no name there can mean a training image.
    if with_persons["persons"] is not None and (same or not _share_names(train, names)):
        with suppress(ShardError):
            open_source(images, _options({**with_persons, "split": split}))
            chosen = with_persons
    return {**chosen, "split": split}


def _options(keywords: Mapping[str, Any]) -> Options:
    given = {field.name: keywords[field.name] for field in fields(Options) if keywords.get(field.name) is not None}
    for name in {"labels", "persons"}.intersection(given):
        given[name] = Path(given[name]).expanduser()
    return Options(**given)


def _share_names(train: Path, names: Sequence[str]) -> bool:
    stems = {Path(name).stem for name in names}
    return train.is_dir() and any(Path(name).stem in stems for name in list_folder(train).images)
