"""The classifier's rounds, for presets to include, and how to find them again in a recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.release.recipe import Recipe, Setup, SignalSpec, ViewSpec

WAVELETS = "wavelets"
ROWS = "teacher_rows"
CONFUSION = "teacher_confusion"
#: Parts of the classifier's share. Its steps get the rest.
MEAN_SHARE = 0.02
OFFSET_SHARE = 0.03
OUTER_SHARE = 0.1
CONFUSION_SHARE = 0.02
#: Beside an extractor's features, the wavelets' part of each row's squared norm.
WAVELET_WEIGHT = 0.15
#: How many of a signal's first coordinates are whitened.
LEADING = {WAVELETS: 384, POOLED: 1024}
#: Each step releases a row for each class, so many classes get fewer steps: about this many rows in all.
MOST_ROWS = 8000
FEWEST_STEPS = 16
#: Stored with a head that reads an extractor alone, which is then used as one linear layer. See `linear.Floors`.
LINEAR = {"least_square": 0.01, "least_kept": 0.1}

Rounds = list[list[ViewSpec | SignalSpec]]


@dataclass(frozen=True)
class Part:
    """One signal that the classifier reads, and the views by which it is standardised."""

    signal: str
    #: Each is the mean of what the ones before it leave.
    means: tuple[str, ...]
    #: The second moment, once centred, of all coordinates or of so many `leading` ones.
    outer: str | None = None
    leading: int | None = None
    #: Its part of a row's squared norm.
    weight: float = 1.0


@dataclass(frozen=True)
class Schedule:
    """How the head descends. A release stores these with its rows, so that its classifier never changes."""

    steps: int = 40
    clip: float = 0.2
    momentum: float = 0.8
    #: The deviation that the noise of all steps may add to a logit. This bounds the step size.
    logit_noise: float = 1.5
    #: The last part of the steps, over which the head is averaged.
    averaged: float = 0.3
    #: A class counts for at most this many times the smallest, or else clipping would drown the rare ones…
    evenness: float = 2.0
    #: …but none is cut to fewer units than this many times the noise, for the sake of one too small to learn.
    least_units: float = 120.0
    #: The value of the column that stands for the bias.
    constant: float = 0.1


@dataclass(frozen=True)
class Design:
    parts: tuple[Part, ...]
    schedule: Schedule


def classifier_rounds(setup: Setup, share: float, wavelets: bool = True) -> Rounds:
    """All of a classifier's rounds, with `share` between them. It reads wavelets, and the extractor if there is one."""
    weights = {POOLED: 1.0} if setup.extractor else {}
    if wavelets:
        weights = {POOLED: 1 - WAVELET_WEIGHT, WAVELETS: WAVELET_WEIGHT} if weights else {WAVELETS: 1.0}
    rounds: Rounds = [[SignalSpec(WAVELETS, WAVELETS)] if wavelets else [], [], []]
    parts = []
    for signal, weight in weights.items():
        first, second, outer = (f"teacher_{signal}_{name}" for name in ("mean", "offset", "outer"))
        part = Part(signal, (first, second), outer, LEADING[signal], weight)
        shifted = _centred(replace(part, means=(first,)), "shifted", False)
        centred = _centred(part, "centred", True)
        own = share / len(weights)
        rounds[0] += [ViewSpec(first, "mean", own * MEAN_SHARE, signal, by_class=False)]
        rounds[1] += [shifted, ViewSpec(second, "mean", own * OFFSET_SHARE, shifted.name, by_class=False)]
        rounds[2] += [centred, ViewSpec(outer, "outer", own * OUTER_SHARE, centred.name, by_class=False)]
        parts.append(part)
    return rounds + head_rounds(setup, share * (1 - (MEAN_SHARE + OFFSET_SHARE) - OUTER_SHARE), parts)


def head_rounds(setup: Setup, share: float, parts: Sequence[Part]) -> Rounds:
    """The steps and the confusion counts, for a preset whose earlier rounds release what `parts` name."""
    schedule = Schedule(steps=max(FEWEST_STEPS, min(Schedule.steps, math.ceil(MOST_ROWS / setup.classes))))
    options = msgspec.json.decode(msgspec.json.encode(Design(tuple(parts), schedule)))
    if [part.signal for part in parts] == [POOLED]:
        options["linear"] = LINEAR
    rows = SignalSpec(ROWS, "teacher-rows", tuple(part.signal for part in parts), options)
    each = share * (1 - CONFUSION_SHARE) / schedule.steps
    steps = [
        ViewSpec(step_name(step), "residual", each, ROWS, options={"step": step}) for step in range(schedule.steps)
    ]
    last = ViewSpec(CONFUSION, "confusion", share * CONFUSION_SHARE, ROWS, options={"classes": setup.classes})
    later: Rounds = [[view] for view in (*steps[1:], last)]
    return [[rows, steps[0]], *later]


def step_name(step: int) -> str:
    return f"teacher_step{step}"


def has_classifier(recipe: Recipe) -> bool:
    return any(signal.name == ROWS for signal in recipe.signals)


def design_of(recipe: Recipe) -> Design:
    return msgspec.convert(next(signal for signal in recipe.signals if signal.name == ROWS).options, Design)


def _centred(part: Part, name: str, cut: bool) -> SignalSpec:
    options = {"means": list(part.means), "leading": part.leading if cut else None}
    return SignalSpec(f"teacher_{part.signal}_{name}", "centred", (part.signal,), options)
