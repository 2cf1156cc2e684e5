"""What `pack` and `index` found."""

from collections import Counter
from dataclasses import dataclass, field

from .errors import ShardError
from .images import Converted, Trait
from .images.convert import FLAT_SPAN

# Below this share of images in colour, a set counts as grey.
_COLOUR_SHARE = 0.01
_RANGE_ADVICE = (
    "Pack them with the scanner's or sensor's range, such as --range 0,4095 for 12 bits, or --range=-1000,1000 for "
    "CT. Take it from a manual, not from the private images."
)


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
    # How many copies were kept out.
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
        # The name and the fault of each unreadable file.
        self.faults: list[tuple[str, str]] = []
        # For each sum of traits, how many images have it, and the first of them.
        self._traits: Counter[int] = Counter()
        self._examples: dict[int, str] = {}
        self._flat_levels = [0] * 256
        self._scales: Counter[tuple[float, ...]] = Counter()

    def add(self, name: str, image: Converted) -> None:
        self.count += 1
        if image.fault is not None:
            self.faults.append((name, image.fault))
            return
        self._traits[image.traits] += 1
        self._examples.setdefault(image.traits, name)
        if image.traits & Trait.FLAT.value:
            self._flat_levels[image.level] += 1
        if image.scale is not None:
            self._scales[image.scale] += 1

    def check(self, min_readable: float, allow_flat: bool, first_frame: bool) -> None:
        """Refuse a set on which a budget would be wasted."""
        if self._readable < min_readable * self.count:
            fix = "Repair or remove them" + (", or lower --min-readable." if self._readable else ".")
            raise ShardError(f"{self._unreadable()} {fix}")
        # Even tones that differ from each other still tell the images apart, unless a range has made them even.
        alike = max(sum(self._flat_levels[low : low + FLAT_SPAN]) for low in range(256))
        if 2 * max(alike, self._count(Trait.BADLY_SCALED)) > self._readable and not allow_flat:
            raise ShardError(f"{self._flat()} If they are meant to look so, give --allow-flat.")
        if len(self._scales) > 1 and 2 * (self._scales.total() - max(self._scales.values())) >= self._readable:
            raise ShardError(self._unlike_scales())
        if self._count(Trait.FRAMES) and not first_frame:
            raise ShardError(
                f"There are several frames or pages in {self._some(Trait.FRAMES)}, and only one would be read. Save "
                "those that you want as PNG, --exclude the files, or say that the first will do: --keep first-frame."
            )

    def notes(self, grey: bool) -> list[str]:
        notes = []
        if self.faults:
            notes.append(f"{self._unreadable()} They add nothing to a release.")
        if self._count(Trait.FLAT | Trait.BADLY_SCALED):
            notes.append(self._flat())
        if len(self._scales) > 1:
            notes.append(self._unlike_scales())
        if not grey and self._count(Trait.COLOUR) < _COLOUR_SHARE * self._readable:
            notes.append("The images are grey. With --grey they are read as one channel, and synthetic ones stay grey.")
        return notes

    @property
    def _readable(self) -> int:
        return self.count - len(self.faults)

    def by_cause(self) -> dict[str, list[str]]:
        causes: dict[str, list[str]] = {}
        for name, cause in self.faults:
            causes.setdefault(cause, []).append(name)
        return causes

    def _unreadable(self) -> str:
        causes = "; ".join(f"{len(names):,} {why}, such as {names[0]!r}" for why, names in self.by_cause().items())
        return f"{len(self.faults):,} of the {self.count:,} images cannot be read: {causes}."

    def _flat(self) -> str:
        start = f"In 8 bits there is next to nothing visible of {self._some(Trait.FLAT | Trait.BADLY_SCALED)}."
        if self._count(Trait.BADLY_SCALED):
            return f"{start} Their window or range does not fit their values. {_RANGE_ADVICE}"
        return f"{start} Check how they were exported. A narrower --range, such as --range 0,15, spreads their levels."

    def _unlike_scales(self) -> str:
        return (
            f"The DICOM files without a window have {len(self._scales):,} different slopes or intercepts, so equal "
            "brightness would stand for unequal values. Give one --range for all, in the rescaled units, such as "
            "Hounsfield's or Bq/ml. Take it from a manual, not from the private images."
        )

    def _count(self, any_of: Trait) -> int:
        return sum(count for traits, count in self._traits.items() if traits & any_of)

    def _some(self, any_of: Trait) -> str:
        example = next(name for traits, name in self._examples.items() if traits & any_of)
        return f"{self._count(any_of):,} of the images, such as {example!r}"
