"""What every kind of source takes and gives."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ..classes import LABEL, Condition, class_columns
from ..errors import ShardError
from ..files import read_image_file
from ..limits import checked_classes
from ..names import split_key
from ..persons import PERSON_IDS

COLUMN_OPTIONS = ("file_column", "label_column", "person_column", "split_column")
# As `--split`, it takes every image.
ALL_SPLITS = "all"
# The cells that mean "no" in some tables of findings, and "not known" in others.
NEGATIVES = ("0", "-1", "blank")
# What `--keep` takes, of which `pack` would otherwise drop or refuse each.
KEEP_ALL = ("copies", "masks", "versions", "scouts", "first-frame")
# An image's split. It is None where the source has no word on it, and empty for an empty cell.
Split = str | None
Images = Callable[[Sequence[int]], Iterable[bytes]]


class NothingToPackError(ShardError):
    """The source lacks the split, or the split has no labelled image."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `pack`'s arguments that choose the images, their labels and their persons."""

    task: str | None = None
    negative: tuple[str, ...] | None = None
    split: str | None = None
    labels: Path | None = None
    persons: Path | None = None
    classes: tuple[str, ...] | None = None
    by: tuple[Condition, ...] = ()
    unlabelled: bool = False
    exclude: tuple[str, ...] = ()
    path_prefix: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    person_column: str | None = None
    split_column: str | None = None
    person_pattern: re.Pattern[str] | None = None
    person_ids: str | None = None
    no_persons: bool = False
    keep_links: bool = False
    keep: tuple[str, ...] = ()
    copies_as_one: bool = False
    drop_unknown: bool = False
    separator: str | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """From `pack`'s keywords, as the user gave them. Those that are no options are passed over."""
        given = {its.name: keywords[its.name] for its in fields(cls) if keywords.get(its.name) is not None}
        for name in given.keys() & {"labels", "persons"}:
            given[name] = Path(given[name]).expanduser()
        for name in given.keys() & {"negative", "by", "exclude", "keep"}:
            given[name] = (given[name],) if isinstance(given[name], str) else tuple(map(str, given[name]))
        given["by"] = tuple(map(Condition.parse, given.get("by", ())))
        if "classes" in given:
            given["classes"] = checked_classes(given["classes"])
            if given["by"] and (columns := class_columns(given["classes"])):
                given |= _unjoined(given["by"], columns)
        if "person_pattern" in given:
            try:
                given["person_pattern"] = re.compile(given["person_pattern"])
            except re.error as error:
                raise ShardError(f"--person-pattern is not a regular expression: {error}. Correct it.") from error
        return cls(**given)

    def __post_init__(self) -> None:
        if self.no_persons:
            self.refuse("--no-persons", "persons", "person_column", "person_pattern")
        if self.person_pattern is not None:
            self.refuse("--person-pattern", "persons", "person_column")
        if self.unlabelled:
            self.refuse("--unlabelled", "task", "classes", "label_column")
        if self.task is None:
            self.refuse("labels without --task", "negative", "separator")
        if self.separator == "":
            raise ShardError("--separator takes what stands between two findings, such as --separator ' '.")
        if not set(self.keep) <= set(KEEP_ALL):
            raise ShardError(f"--keep takes some of {', '.join(KEEP_ALL)}, such as --keep masks,versions.")
        if not set(self.negative or ()) <= set(NEGATIVES):
            raise ShardError(f"--negative takes some of {', '.join(NEGATIVES)}, such as --negative 0,blank.")
        if not all(pattern.strip("./") for pattern in self.exclude):
            raise ShardError("--exclude takes a pattern for names, such as --exclude '*_mask.png'.")
        if self.person_ids not in (None, *PERSON_IDS):
            raise ShardError(f"--person-ids takes {' or '.join(PERSON_IDS)}, not {self.person_ids!r}.")
        keys = [LABEL, *(condition.key.casefold() for condition in self.by)]
        if len(set(keys)) < len(keys):
            raise ShardError(f"--by takes each column once, and not one named {LABEL!r}. Leave it out, or rename it.")

    @property
    def declares_classes(self) -> bool:
        """Whether no class name comes from the private data."""
        has_labels = self.classes is not None or self.task is not None or self.unlabelled
        return has_labels and all(condition.values for condition in self.by)

    @property
    def reads_persons(self) -> bool:
        """Whether a column of persons beside the labels is wanted."""
        return self.persons is None and self.person_pattern is None and not self.no_persons

    def keeps(self, kind: str) -> bool:
        return kind in self.keep or self.keep_links

    def excludes(self, name: str) -> bool:
        """As in `.gitignore`, a pattern fits a file or a folder: at any depth or, after a slash, at the top."""
        if not self.exclude:
            return False
        path = PurePosixPath("/", name)
        return any(its.match(pattern) for pattern in self.exclude for its in (path, *path.parents))

    def refuse(self, kind: str, *names: str) -> None:
        """Refuse options that this kind of source would ignore."""
        for name in names:
            if getattr(self, name) not in (None, ()):
                raise ShardError(f"--{name.replace('_', '-')} does not apply to {kind}. Leave it out.")

    def refuse_columns(self, kind: str) -> None:
        """For a source without a table of labels. The other columns may be those of a table of persons."""
        self.refuse(kind, "negative", "separator", "label_column", "split_column")

    def chosen_split(self, offered: Collection[str], source: Path) -> str | None:
        """The split to pack, or None for every image."""
        split = split_key(self.split or "train")
        if split == ALL_SPLITS or (not offered and self.split is None):
            return None
        if split not in offered:
            choices = ", ".join([*sorted(offered)[:20], ALL_SPLITS])
            fix = f"Choose --split from: {choices}" if offered else "It has none: leave --split out"
            raise NothingToPackError(f"{source} has no split {self.split or 'train'!r}. {fix}.")
        return split

    def chosen_splits(self, found: Collection[Split], source: Path) -> set[Split]:
        """Which of the images' splits are packed: by default `train`, and images of which nothing is said."""
        offered = set(filter(None, found))
        if self.split is None and None in found and offered <= {"train"}:
            return {None, "train"}
        if self.split is None and None in found:
            raise ShardError(
                f"{source} has some images in a split ({', '.join(sorted(offered)[:20])}), and others in none. "
                f"Declare which to pack: --split {ALL_SPLITS} takes them all, --split {max(offered)} only those."
            )
        if self.split is None and found and not offered:
            raise ShardError(f"The column of splits in {source} is empty. Fill it in, or give --split {ALL_SPLITS}.")
        split = self.chosen_split(offered, source)
        return set(found) if split is None else {split}


def _unjoined(by: Sequence[Condition], columns: Mapping[str, list[str]]) -> dict[str, Any]:
    """The classes of an earlier packing declare the labels and the values of each condition."""
    values = {key: tuple(dict.fromkeys(column)) for key, column in columns.items()}
    declared = tuple(replace(condition, values=condition.values or values.get(condition.key, ())) for condition in by)
    return {"classes": values.get(LABEL), "by": declared}


@dataclass(kw_only=True)
class Source:
    """Labelled images. `names`, `labels`, `conditions` and `persons` have an entry for each row."""

    names: list[str]
    labels: list[str]
    # The value of each `--by`, which is empty for an empty cell.
    conditions: list[tuple[str, ...]] | None = None
    # Each is a `person_key`.
    persons: list[str] | None = None
    # The files' bytes for some rows, which ascend. It is sent to every rank, so it must be one that can be pickled.
    images: Images
    # Those that the source has, until `open_source` has settled them.
    classes: list[str]
    # The refusal, if a table beside the images names persons that cannot be read, and no others are found.
    unread_persons: str | None = None
    # The tables that hold the source's own rows.
    tables: Sequence[Path] = ()
    # The folder, where the names are files in one.
    root: Path | None = None
    missing: int = 0
    left_out: int = 0
    # Whether it has images in no split, beside the split that was chosen.
    is_partly_split: bool = False
    skipped: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def only(self, rows: Sequence[int]) -> "Source":
        """With these rows, which ascend."""
        columns = {name: getattr(self, name) for name in ("names", "labels", "conditions", "persons")}
        kept: dict[str, Any] = {name: column and [column[row] for row in rows] for name, column in columns.items()}
        return replace(self, images=partial(_read_some, self.images, rows), **kept)

    def all_notes(self) -> list[str]:
        counts = {
            "Rows of the labels with no image on disk": self.missing,
            "Images left out for want of a class": self.left_out,
            "Links to files that are packed under another path": len(self.linked),
        }
        return self.notes + [f"{what}: {count:,}." for what, count in counts.items() if count]


def read_files(root: Path, names: Sequence[str], rows: Sequence[int]) -> Iterator[bytes]:
    """With the first two arguments bound, the `images` of a source whose names are files."""
    return (read_image_file(f"{root}/{names[row]}") for row in rows)


def _read_some(images: Images, kept: Sequence[int], rows: Sequence[int]) -> Iterable[bytes]:
    return images([kept[row] for row in rows])


def split_note(chosen: Collection[Split], splits: Iterable[Split]) -> list[str]:
    """Names the other splits of the images, so that a misspelt one shows."""
    counts = Counter(split for split in splits if split not in chosen)
    others = [f"{count:,} in {repr(split) if split else 'none'}" for split, count in counts.most_common(10)]
    if not others:
        return []
    split = next(filter(None, chosen))
    return [f"Only the split {split!r} is packed, and not the images of others: {', '.join(others)}."]
