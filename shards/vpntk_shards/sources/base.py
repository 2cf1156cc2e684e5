"""What every kind of source takes and gives."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import ShardError
from ..files import read_image_file
from ..names import split_key

COLUMN_OPTIONS = ("file_column", "label_column", "person_column", "split_column")


class NothingToPackError(ShardError):
    """The source lacks the split, or the split has no labelled image."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `pack`'s arguments that choose the images, their labels and their persons."""

    task: str | None = None
    split: str | None = None
    labels: Path | None = None
    persons: Path | None = None
    classes: tuple[str, ...] | None = None
    file_column: str | None = None
    label_column: str | None = None
    person_column: str | None = None
    split_column: str | None = None
    no_persons: bool = False

    def __post_init__(self) -> None:
        if self.no_persons:
            self.refuse("--no-persons", "persons", "person_column")

    def refuse(self, kind: str, *names: str) -> None:
        """Refuse options that this kind of source would ignore."""
        for name in names:
            if getattr(self, name) is not None:
                raise ShardError(f"--{name.replace('_', '-')} does not apply to {kind}. Leave it out.")

    def refuse_columns(self, kind: str) -> None:
        """For a source without a table of labels. A table of persons has columns too."""
        self.refuse(kind, *(COLUMN_OPTIONS if self.persons is None else ("label_column", "split_column")))

    def chosen_split(self, offered: Collection[str], source: Path) -> str | None:
        """The split to pack, or None for all of a source that has no splits."""
        if not offered and self.split is None:
            return None
        split = split_key(self.split or "train")
        if split not in offered:
            fix = (
                f"Choose --split from: {', '.join(sorted(offered)[:20])}"
                if offered
                else "It has none: leave --split out"
            )
            raise NothingToPackError(f"{source} has no split {self.split or 'train'!r}. {fix}.")
        return split


@dataclass(kw_only=True)
class Source:
    """Labelled images. `names`, `labels` and `persons` have an entry for each row."""

    names: list[str]
    labels: list[str]
    persons: list[str] | None = None
    # The files' bytes for some rows, which ascend. It is sent to every rank, so it must be one that can be pickled.
    images: Callable[[Sequence[int]], Iterable[bytes]]
    # The classes, unless the user declares others.
    classes: list[str]
    # What places each image in a test split, where that is not its name. None stands for the image's bytes.
    ids: list[str | None] | None = None
    # The folder, where the names are files in one.
    root: Path | None = None
    missing: int = 0
    left_out: int = 0
    skipped: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def all_notes(self) -> list[str]:
        counts = {
            "Rows of the labels with no image on disk": self.missing,
            "Images left out for want of a class": self.left_out,
            "Links to files that are packed under another path": len(self.linked),
        }
        return self.notes + [f"{what}: {count:,}." for what, count in counts.items() if count]


def read_files(root: Path, names: Sequence[str], rows: Sequence[int]) -> Iterator[bytes]:
    """With the first two arguments bound, the `images` of a source whose names are files."""
    return (read_image_file(root / names[row]) for row in rows)


def split_note(split: str | None, splits: Iterable[str | None]) -> list[str]:
    """Names the other splits of the images, so that a misspelt one shows."""
    others = [f"{count:,} in {name!r}" for name, count in Counter(splits).most_common(10) if name and name != split]
    return [f"Only the split {split!r} is packed, and not the images of others: {', '.join(others)}."] if others else []
