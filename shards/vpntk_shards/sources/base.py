"""What every kind of source takes and gives."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import ShardError

SPLIT_NAMES = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "test": "test"}


@dataclass(frozen=True)
class Options:
    task: str | None
    split: str | None
    labels: Path | None
    persons: Path | None
    classes_declared: bool

    def refuse(self, kind: str, *names: str) -> None:
        """Refuse options that this kind of source would ignore."""
        for name in names:
            if getattr(self, name) is not None:
                raise ShardError(f"--{name} does not apply to {kind}. Leave it out.")

    def chosen_split(self, offered: Collection[str], source: Path) -> str | None:
        """The split to pack, or None for all of a source that has no splits."""
        if not offered and self.split is None:
            return None
        split = SPLIT_NAMES.get((self.split or "train").lower())
        if split not in offered:
            fix = f"Choose --split from: {', '.join(sorted(offered))}" if offered else "It has none: leave --split out"
            raise ShardError(f"{source} has no split {self.split or 'train'!r}. {fix}.")
        return split


@dataclass(kw_only=True)
class Source:
    """Labelled images. `names`, `labels`, `persons` and `images` run in parallel, and only `images` is lazy."""

    names: list[str]
    labels: list[str]
    persons: list[str] | None = None
    images: Iterable[bytes]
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
