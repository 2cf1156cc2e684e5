"""What `--preset vpntk` releases: the appearance of the starting images, views of the extractors, and a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch

from vpntk_dist.classifier.rounds import Rounds, classifier_rounds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.extractors import LAYER, load_extractor
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.methods.images.rounds import appearance_rounds
from vpntk_dist.methods.vpntk import tuning
from vpntk_dist.methods.vpntk.signals import Bands
from vpntk_dist.release.recipe import BICUBIC, SECOND, Preset, Round, Setup, SignalSpec, Tap, ViewSpec, flag_of

#: Each is the name of a view, and of its signal.
BANDS = "bands"
OUTLINE = "outline"
#: An extractor's side serves images of up to this many times that side, as 224 px does for 256.
REACH = 8 / 7
#: The positions of one class are about 60,000 numbers.
MOST_CLASSES = 250


@dataclass(frozen=True)
class Reading:
    """One extractor, with the sides and the layers at which it is read."""

    role: str
    is_convolutional: bool
    sides: Sequence[int]
    depth: int

    @property
    def layers(self) -> tuning.Layers:
        return tuning.CONVOLUTIONAL if self.is_convolutional else tuning.TRANSFORMER

    def tap(self, depth: float, side: int) -> Tap:
        return Tap(self.role, f"{LAYER}{round(depth * self.depth)}", side)


def _rounds(setup: Setup) -> list[Round]:
    if setup.extractor is None:
        raise UserError("--preset vpntk needs an extractor. Leave --extractor out, or use --preset images.")
    *_, last = setup.extractors
    readings = [reading(role, name, setup.size, role == last) for role, name in setup.extractors.items()]
    statistics = [signal for own in readings for signal in _statistics(own)]
    strands: list[Sequence[Round]] = [
        [[*statistics, *_positions(readings), *_bands(setup.size), *_outline(setup.size)]],
        *(_centred_means(signal.name, 1 / len(statistics)) for signal in statistics),
        appearance_rounds(setup, tuning.SHARES["appearance"]),
        classifier_rounds(setup, tuning.SHARES["classifier"], wavelets=False),
    ]
    return [[part for strand in round for part in strand] for round in zip_longest(*strands, fillvalue=())]


def reading(role: str, name: str, size: int, is_last: bool) -> Reading:
    """A convolutional network reads any side, and a transformer only those that it was trained for.

    The last extractor is read up to the images' side, and the others at their least side alone. A recipient enlarges
    small images to the trained side, so a convolutional one reads them enlarged too.
    """
    try:
        weights = find_weights(name, flag=flag_of(role))
    except UserError as error:
        raise UserError(f"{error} Or use --preset images, which needs no weights.") from None
    extractor = load_extractor(weights, weights.side, torch.device("cpu"), torch.float32)
    try:
        depth = extractor.last_layer()
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UserError(
            f"--preset vpntk reads an extractor's layers, and {name} does not give them ({error!r}). "
            f"Choose another {flag_of(role)}."
        ) from None
    if extractor.is_convolutional:
        coarsest = round(weights.side * tuning.COARSEST_READING)
        sides = [coarsest, 2 * coarsest]
        while is_last and sides[-1] * REACH < max(size, min(weights.side, tuning.MOST_ENLARGED * size)):
            sides.append(2 * sides[-1])
    else:
        sides = [weights.least_side]
        if is_last and sides[0] * REACH < size and sides[0] < weights.side:
            sides.append(weights.side)
    return Reading(role, extractor.is_convolutional, sides, depth)


def _statistics(reading: Reading) -> list[SignalSpec]:
    """A few of a transformer's tokens are far longer than the rest, so each is standardised first."""
    options = {"standardise": not reading.is_convolutional, "least_variance": tuning.LEAST_VARIANCE}
    taps = dict.fromkeys(reading.tap(depth, side) for side in reading.sides for depth in reading.layers.statistics)
    return [SignalSpec(f"statistics({tap.signal})", "statistics", (tap.signal,), options) for tap in taps]


def _positions(readings: Sequence[Reading]) -> Round:
    taps = [own.tap(*pair) for own in readings for pair in zip(own.layers.positions, own.sides, strict=False)]
    signals = [SignalSpec(f"positions({tap.signal})", "positions", (tap.signal,), {"grid": None}) for tap in taps]
    share = tuning.SHARES["positions"] / len(signals)
    return [*signals, *(ViewSpec(signal.name, "mean", share, signal.name, radius=1) for signal in signals)]


def _bands(size: int) -> Round:
    options = {"bands": {"side": size, **tuning.BAND_EDGES}, **tuning.PHOTOGRAPH}
    view = ViewSpec(BANDS, "mean", tuning.SHARES[BANDS], BANDS, radius=1, by_class=False)
    return [SignalSpec(BANDS, BANDS, options=options), view]


def _outline(size: int) -> Round:
    bands: Json = {"side": min(size, tuning.OUTLINE_SIDE), **tuning.BAND_EDGES}
    if Bands(**bands).count <= tuning.FIRST_FINE_BAND:
        return []
    signal = SignalSpec(OUTLINE, OUTLINE, options={"bands": bands, "first": tuning.FIRST_FINE_BAND})
    return [signal, ViewSpec(OUTLINE, "mean", tuning.SHARES[OUTLINE], OUTLINE, radius=1, by_class=False)]


def _centred_means(signal: str, part: float) -> Rounds:
    """Class means of a signal, after the rounds that find its centre. Rows are brought back to norm 1 after each."""
    names = [f"centre{number}({signal})" for number in range(tuning.CENTRINGS)]
    share = part * tuning.SHARES["centres"] / len(names)
    rounds: Rounds = [[ViewSpec(names[0], "mean", share, signal, by_class=False)]]
    for number in range(1, len(names) + 1):
        options = {"means": names[:number], "leading": None}
        rows = SignalSpec(f"centred{number}({signal})", "recentred", (signal,), options)
        if number < len(names):
            rounds.append([rows, ViewSpec(names[number], "mean", share, rows.name, by_class=False)])
    return [*rounds, [rows, ViewSpec(f"mean({signal})", "mean", part * tuning.SHARES["means"], rows.name)]]


VPNTK = Preset(
    _rounds,
    prompt="pixels",
    size=256,
    extractor="facebook/dinov2-small",
    most_classes=MOST_CLASSES,
    enlarging=BICUBIC,
    others={SECOND: "timm/resnet18.a1_in1k"},
)
