"""What `pack` and `index` found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .errors import ShardError
from .images import Converted
from .manifest import Manifest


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
    # How many images have no class: an empty label, say, or two hair colours.
    left_out: int = 0
    # Stray files, and images that the labels do not list.
    skipped: list[str] = field(default_factory=list)
    # Images that are packed but cannot be decoded.
    unreadable: list[str]
    unreadable_by_cause: dict[str, list[str]] = field(default_factory=dict)
    # Groups of files with the same picture.
    duplicates: list[list[str]]
    # How often the most frequent picture is in the main output. Per image, k copies weigh k times the sensitivity.
    most_copies: int = 1
    # How many copies `copies_as_one` kept out.
    copies_dropped: int = 0
    # Further paths that links give to a packed file. They are not packed again.
    linked: list[str] = field(default_factory=list)
    contact_sheet: str | None = None
    # What the user should know before spending any budget, in sentences.
    notes: list[str] = field(default_factory=list)


class Findings:
    """Collects what was seen of each image."""

    def __init__(self) -> None:
        self.count = 0
        self._faults: list[tuple[str, str]] = []
        self._first: dict[int, str] = {}
        self._groups: dict[int, list[str]] = {}
        self._seen: Counter[str] = Counter()
        self._example: dict[str, str] = {}

    def add(self, name: str, image: Converted) -> None:
        self.count += 1
        if image.fault is not None:
            self._faults.append((name, image.fault))
            return
        if image.content in self._first:
            self._groups.setdefault(image.content, [self._first[image.content]]).append(name)
        self._first.setdefault(image.content, name)
        traits = {
            "colour": not image.is_grey,
            "deep": image.fits is not None,
            "ill-fitting": image.fits is False,
            "frames": image.frames > 1,
        }
        for trait in filter(traits.get, traits):
            self._seen[trait] += 1
            self._example.setdefault(trait, name)

    def check(self, min_readable: float) -> None:
        """Refuse a set on which a budget would be wasted."""
        readable = self.count - len(self._faults)
        if readable < min_readable * self.count:
            fix = "Repair or remove them" + (", or lower --min-readable." if readable else ".")
            raise ShardError(f"{self._unreadable()} {fix}")
        if 2 * self._seen["ill-fitting"] > max(self._seen["deep"], readable // 10):
            raise ShardError(self._ill_fitting())

    def summary(self, manifest: Manifest, notes: list[str]) -> dict[str, Any]:
        """The fields of a `PackReport` that follow from the images."""
        notes, most_copies = list(notes), manifest.most_copies or 0
        if self._faults:
            notes.append(f"{self._unreadable()} They add nothing to a release.")
        if self._seen["ill-fitting"]:
            notes.append(self._ill_fitting())
        if self._seen["frames"]:
            notes.append(f"Only the first frame or page is read of {self._some('frames')}.")
        if not manifest.grey and self._seen["colour"] < (self.count - len(self._faults)) / 100:
            notes.append("The images are grey. With --grey they are read as one channel, and synthetic ones stay grey.")
        if most_copies > 1:
            fix = "Copies should have one person." if manifest.persons else "--copies-as-one packs each picture once."
            notes.append(
                f"One picture occurs {most_copies} times, so per image it is protected only as a group of "
                f"{most_copies}. {fix}"
            )
        return {
            "unreadable": [name for name, _ in self._faults],
            "unreadable_by_cause": self._by_cause(),
            "duplicates": list(self._groups.values()),
            "most_copies": most_copies,
            "notes": notes,
        }

    def _by_cause(self) -> dict[str, list[str]]:
        causes: dict[str, list[str]] = {}
        for name, cause in self._faults:
            causes.setdefault(cause, []).append(name)
        return causes

    def _unreadable(self) -> str:
        causes = "; ".join(f"{len(names):,} {why}, such as {names[0]!r}" for why, names in self._by_cause().items())
        return f"{len(self._faults):,} of the {self.count:,} images cannot be read: {causes}."

    def _ill_fitting(self) -> str:
        return (
            f"The range of the file's number type leaves next to nothing visible of {self._some('ill-fitting')}. "
            "Pack them with the scanner's or sensor's range, such as --range 0,4095 for 12 bits, or "
            "--range=-1000,1000 for CT. Take it from a manual, not from the private images."
        )

    def _some(self, trait: str) -> str:
        return f"{self._seen[trait]:,} of the images, such as {self._example[trait]!r}"
