"""The public recipe of a release. It depends on the options and the class names alone, never on the images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vpntk_dist.privacy.calibration import Guarantee

COUNT = "count"
PIXELS = "pixels"
#: What `--extractor` is given to use none.
NO_EXTRACTOR = "none"


@dataclass(frozen=True)
class ViewSpec:
    name: str
    #: A name in the registry of views.
    kind: str
    #: Its part of the budget. A recipe's shares add up to 1, over all rounds.
    share: float
    #: `pixels`, the extractor's `pooled` or a layer (`stage0`, …), a `SignalSpec`'s name, or a signal's kind.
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
    #: The side at which it is fed.
    side: int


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
    #: Its layers are the signals `second.stage0`, `second.stage1`, …
    second_extractor: ExtractorSpec | None = None

    @property
    def extractors(self) -> list[ExtractorSpec]:
        return [spec for spec in (self.extractor, self.second_extractor) if spec]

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
    #: The one that the user named, or else the preset's own. None if there is none.
    extractor: str | None = None
    guarantee: Guarantee = field(default_factory=lambda: Guarantee(1))
    second_extractor: str | None = None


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
    #: The extractor is never fed at less than this side.
    least_side: int = 32
    count_share: float = 0.01
    #: With more, the release or its fit would outgrow an ordinary machine.
    most_classes: int = 1000
    #: If given, larger images are reduced to this side for the extractor.
    most_side: int | None = None
    #: The default for a preset that can read two. It goes with the preset's own extractor only.
    second_extractor: str | None = None

    @property
    def extractors(self) -> dict[str, str]:
        """The names of those that it reads by default, under the options that replace them."""
        own = {"extractor": self.extractor, "second_extractor": self.second_extractor}
        return {option: name for option, name in own.items() if name}
