"""The public recipe of a release. It depends on the options and the class names alone, never on the images."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vpntk_dist.privacy.calibration import Guarantee

COUNT = "count"
PIXELS = "pixels"
BILINEAR = "bilinear"
BICUBIC = "bicubic"
#: What `--extractor` is given to use none.
NO_EXTRACTOR = "none"
#: Each extractor has a role: the name of the option that chooses it, and of its entry in a release's description.
FIRST = "extractor"
SECOND = "second_extractor"
ROLES = (FIRST, SECOND)
_TAP = re.compile(r"(?:(?P<role>[a-z]+)\.)?(?P<output>pooled|stage\d+)(?:@(?P<side>\d+))?")


class Tap(NamedTuple):
    """One output of one extractor at one side. As a signal it is named `pooled`, `stage4@98` or `second.stage1@56`."""

    role: str
    output: str
    #: None is the side in the extractor's `ExtractorSpec`.
    side: int | None = None

    @staticmethod
    def of(signal: str) -> "Tap | None":
        """None for a signal that no extractor gives."""
        if (parts := _TAP.fullmatch(signal)) is None:
            return None
        role = f"{parts['role']}_{FIRST}" if parts["role"] else FIRST
        return Tap(role, parts["output"], int(parts["side"]) if parts["side"] else None)

    @property
    def signal(self) -> str:
        prefix = "" if self.role == FIRST else self.role.removesuffix(f"_{FIRST}") + "."
        return prefix + self.output + (f"@{self.side}" if self.side else "")


def flag_of(role: str) -> str:
    return "--" + role.replace("_", "-")


@dataclass(frozen=True)
class ViewSpec:
    name: str
    #: A name in the registry of views.
    kind: str
    #: Its part of the budget. A recipe's shares add up to 1, over all rounds.
    share: float
    #: `pixels`, a `Tap` such as `pooled` or `stage0`, a `SignalSpec`'s name, or a signal's kind.
    signal: str = PIXELS
    #: Rows are divided by this. Without it, each is divided by its own norm.
    radius: float | None = None
    #: A `mean` view of an earlier round, whose released value is first subtracted.
    centre: str | None = None
    #: Without this, one sum is taken over all classes. It has less noise than the sum of the classes' sums.
    by_class: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    #: Set from its place in the preset.
    round: int = 0
    #: A view that is less sensitive than a unit vector may be amplified by the ratio, at the same cost.
    gain: float = 1.0

    @property
    def scale(self) -> float:
        """What its sums are multiplied by before the noise is added."""
        return self.gain * math.sqrt(self.share)

    @property
    def tensor(self) -> str:
        """Its name in `release.safetensors`."""
        return f"{'sum' if self.by_class else 'total'}.{self.name}"


@dataclass(frozen=True)
class SignalSpec:
    """Something that is computed from each image for views to read."""

    name: str
    #: A name in the registry of signals.
    kind: str
    #: The signals that it is computed from.
    needs: tuple[str, ...] = (PIXELS,)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ExtractorSpec:
    name: str
    sha256: str
    #: The side at which it is fed, unless a tap names another.
    side: int
    #: How smaller images are brought to the release's size, and to that side.
    enlarging: str = BILINEAR


@dataclass(frozen=True)
class Recipe:
    preset: str
    size: int
    seed: int
    views: tuple[ViewSpec, ...]
    extractor: ExtractorSpec | None
    signals: tuple[SignalSpec, ...] = ()
    #: 1 for grey images.
    channels: int = 3
    #: How image files were read, for `vpntk_shards.Reading.from_json`. Empty in older releases.
    reading: dict[str, Any] = field(default_factory=dict)
    #: The extractors after the first, by role.
    others: dict[str, ExtractorSpec] = field(default_factory=dict)

    @property
    def by_role(self) -> dict[str, ExtractorSpec]:
        return ({FIRST: self.extractor} if self.extractor else {}) | self.others

    @property
    def extractors(self) -> list[ExtractorSpec]:
        return list(self.by_role.values())

    @property
    def enlarging(self) -> str:
        return self.extractor.enlarging if self.extractor else BILINEAR

    def view(self, name: str) -> ViewSpec:
        return next(view for view in self.views if view.name == name)

    @property
    def rounds(self) -> range:
        return range(1 + max((view.round for view in self.views), default=-1))

    def views_of(self, round: int) -> list[ViewSpec]:
        return [view for view in self.views if view.round == round]

    @property
    def largest_norm(self) -> float:
        """The length of the longest vector that one unit can add. It is 1 unless a view has a gain."""
        return math.hypot(*(view.scale for view in self.views))


@dataclass(frozen=True)
class Setup:
    """The public facts that a preset may go by."""

    size: int
    channels: int = 3
    classes: int = 2
    guarantee: Guarantee = field(default_factory=lambda: Guarantee(1))
    #: By role, the one that the user named, or else the preset's own.
    extractors: dict[str, str] = field(default_factory=dict)

    @property
    def extractor(self) -> str | None:
        return self.extractors.get(FIRST)


#: What one all-reduce and one draw release, with any signals that these views or later ones read.
Round = Sequence[ViewSpec | SignalSpec]


@dataclass(frozen=True)
class Preset:
    #: `count` is added to the first round, and the shares are scaled to fill the rest.
    rounds: Callable[[Setup], Sequence[Round]]
    #: The prompt that `fit` trains by default.
    prompt: str
    size: int = 64
    extractor: str | None = None
    count_share: float = 0.01
    #: With more, the release or its fit would outgrow an ordinary machine.
    most_classes: int = 1000
    #: Whether the extractor is fed at the images' side, and not at the one that it was trained for.
    feeds_at_size: bool = False
    #: Bicubic is what pretrained networks are used to.
    enlarging: str = BILINEAR
    #: The default extractors after the first, by role. They go with the preset's own first one only.
    others: dict[str, str] = field(default_factory=dict)

    @property
    def extractors(self) -> dict[str, str]:
        """The names of those that it reads by default, by role."""
        return ({FIRST: self.extractor} if self.extractor else {}) | self.others
