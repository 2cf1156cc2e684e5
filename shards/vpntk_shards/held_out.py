"""How to pack the test images that go with a training source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import ShardError
from .files import list_folder
from .sources import Options, Source, kind_of, open_source
from .sources.base import ALL_SPLITS, COLUMN_OPTIONS, NothingToPackError

# The options that hold for any test images, and those that need a table.
_ALWAYS = (
    *("range", "bands", "grey", "fit", "min_readable", "allow_flat"),
    *("no_persons", "person_ids", "id_scope", "exclude", "keep", "copies_as_one"),
)
_OF_TABLES = (*COLUMN_OPTIONS, "task", "negative", "separator", "by", "drop_unknown", "path_prefix")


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
    if test is None and options.get("split") in ("test", ALL_SPLITS):
        return None
    train = Path(source).expanduser()
    images = Path(test or source).expanduser()
    is_same = images.resolve() == train.resolve()
    chosen = {name: options[name] for name in (*_ALWAYS, *_OF_TABLES, "labels", "unlabelled") if name in options}
    if test_labels is not None:
        chosen["labels"] = test_labels
    elif not is_same and images.is_dir():
        # A table is not tried on another folder, where the same file names may stand for other images.
        kind, _ = kind_of(images, Options.of({**chosen, "labels": None}))
        if kind in ("table", "folders"):
            chosen["labels"] = None
        if kind == "folders" and chosen.get("by"):
            raise ShardError(
                f"--by needs its columns for the images in {test} too. Give their table with --test-labels."
            )
        if kind == "folders":
            chosen |= dict.fromkeys(_OF_TABLES)
    has_fixed_classes = (chosen.get("task") or chosen.get("unlabelled")) and not chosen.get("by")
    chosen["classes"] = None if has_fixed_classes else list(classes)
    with_persons = chosen | {name: options.get(name) for name in ("persons", "file_column", "person_column")}
    if options.get("persons") is not None:
        chosen["person_column"] = None
        if chosen.get("labels") is None and chosen.get("label_column") is None:
            chosen["file_column"] = None
    try:
        if (found := _test_split(images, chosen, is_given=test is not None)) is None:
            return None
    except ShardError as error:
        if test is not None:
            raise ShardError(f"The test images cannot be used. {error}") from error
        raise ShardError(
            f"The source's own test split cannot be used. {error} If it has no labels, give other images with --test, "
            "or set some aside with --test-fraction."
        ) from error
    split, its_source = found
    # Persons serve if they cover the test images, and no name in their table can mean a training image.
    if options.get("person_pattern") is not None:
        with_persons = chosen | {"person_pattern": options["person_pattern"]}
    elif with_persons["persons"] is None or (not is_same and _share_names(train, its_source.names)):
        return {**chosen, "split": split}
    with suppress(ShardError):
        open_source(images, Options.of({**with_persons, "split": split}))
        chosen = with_persons
    return {**chosen, "split": split}


def _test_split(images: Path, keywords: Mapping[str, Any], is_given: bool) -> tuple[str | None, Source] | None:
    """The split `test` or else, of images that were given as the test set, what `pack` takes by default."""

    def opened(split: str | None) -> tuple[str | None, Source]:
        return split, open_source(images, Options.of({**keywords, "split": split}))

    with suppress(NothingToPackError):
        split, source = opened("test")
        if is_given and source.is_partly_split:
            raise ShardError(
                f"{images} has some images in a split 'test', and others in none. Pack the test images with --split, "
                "and give those shards to --test."
            )
        return split, source
    if not is_given:
        return None
    with suppress(NothingToPackError):
        return opened(None)
    return opened(ALL_SPLITS)


def _share_names(train: Path, names: Sequence[str]) -> bool:
    stems = {Path(name).stem for name in names}
    return train.is_dir() and any(Path(name).stem in stems for name in list_folder(train).images)
