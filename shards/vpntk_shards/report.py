"""What `pack` and `index` found."""

from dataclasses import dataclass, field

from .errors import ShardError
from .hashes import UNREADABLE


@dataclass(frozen=True, kw_only=True)
class PackReport:
    """Exact counts and file names: as private as the images themselves.

    `count`, `class_counts` and `persons` describe the main output. The findings cover the test output as well.
    """

    count: int
    test_count: int = 0
    classes: list[str]
    class_counts: list[int]
    persons: int | None
    # How many images the labels list that are not on disk.
    missing: int = 0
    # How many images the task gives no class, such as those with two hair colours.
    left_out: int = 0
    # Stray files, and images that the labels do not list.
    skipped: list[str] = field(default_factory=list)
    # Images that are packed but cannot be decoded.
    unreadable: list[str]
    # Groups of files with the same picture.
    duplicates: list[list[str]]
    # How often the most frequent picture is in the main output. Per image, k copies weigh k times the sensitivity.
    most_copies: int = 1
    # How many copies `copies_as_one` kept out.
    copies_dropped: int = 0
    # Further paths that links give to a packed file. They are not packed again.
    linked: list[str] = field(default_factory=list)


class Findings:
    """Collects unreadable and identical images."""

    def __init__(self) -> None:
        self.unreadable: list[str] = []
        self._first: dict[int, str] = {}
        self._groups: dict[int, list[str]] = {}

    def add(self, name: str, digest: int) -> None:
        if digest == UNREADABLE:
            self.unreadable.append(name)
        elif digest in self._first:
            self._groups.setdefault(digest, [self._first[digest]]).append(name)
        else:
            self._first[digest] = name

    def require_readable(self, count: int, share: float) -> None:
        if count - len(self.unreadable) < share * count:
            raise ShardError(
                f"{len(self.unreadable):,} of the {count:,} images cannot be read, such as {self.unreadable[0]!r}. "
                "Repair or remove them, or lower --min-readable."
            )

    @property
    def duplicates(self) -> list[list[str]]:
        return list(self._groups.values())
