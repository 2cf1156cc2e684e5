"""The five rounds that describe how the classes look. Each spends its share where the ones before it found signal."""

from dataclasses import asdict, dataclass
from itertools import zip_longest

from vpntk_dist.classifier.rounds import classifier_rounds
from vpntk_dist.engine.views import one_sided
from vpntk_dist.privacy.calibration import SENSITIVITY
from vpntk_dist.release.recipe import Preset, Round, Setup, SignalSpec, ViewSpec

# The signals.
LAYOUT = "layout"
TRAITS = "traits"
APPEARANCE = "appearance"
# The views, in the order of their rounds.
LAYOUT_CENTRE = "layout_centre"
TRAITS_CENTRE = "traits_centre"
LAYOUT_OFFSET = "layout_offset"
AMPLITUDES = "layout_amplitudes"
LAYOUT_OUTER = "layout_outer"
LAYOUT_MEAN = "layout_mean"
CLASS_MEAN = "class_mean"
CLASS_OUTER = "class_outer"
SPREAD = "spread"

#: The classifier's part of what the count leaves. Appearance gets the rest.
CLASSIFIER_SHARE = 0.7
#: Each view's part of what appearance gets.
PARTS = {
    LAYOUT_CENTRE: 0.03,
    TRAITS_CENTRE: 0.06,
    LAYOUT_OFFSET: 0.03,
    AMPLITUDES: 0.03,
    LAYOUT_OUTER: 0.18,
    LAYOUT_MEAN: 0.3,
    CLASS_MEAN: 0.1,
    CLASS_OUTER: 0.24,
    SPREAD: 0.03,
}
#: Traits have a deviation near 1 each, so few images lie further than this from the usual photograph.
TRAITS_RADIUS = 10


@dataclass(frozen=True)
class Tuning:
    """How the sums are read. Later rounds depend on it, so a release stores it, as the options of `layout_offset`."""

    #: The least that layouts are taken to lie from their centre, squared.
    least_square_radius: float = 0.04
    #: Over the square root of the noise, this is the number of coefficients that get a covariance.
    coefficients: float = 8.0
    least_coefficients: int = 16
    #: The same for the directions in which each class gets a covariance of its own.
    directions: float = 2.2
    least_directions: int = 4
    #: The least that a coefficient is taken to vary, relative to the mean one.
    least_amplitude: float = 0.01
    #: A centre with less energy than this says nothing about symmetry.
    faint_energy: float = 0.02
    #: Mirror-odd coefficients are weighted by the centre's odd energy over its even one, to this power.
    asymmetry_power: float = 0.4
    least_asymmetry: float = 0.25
    #: A coefficient's weight is 1 / (1 + (detail_falloff · frequency / side)²).
    detail_falloff: float = 1.5
    #: The weights of brightness and of the two colour axes.
    axis_weights: tuple[float, ...] = (1.0, 0.6, 0.4)
    #: The usual variance of a trait within a class.
    trait_variance: float = 0.7
    #: The least distance from a class's mean whose logarithm is taken, relative to the usual one.
    least_distance: float = 0.01
    #: A class's variances are at least this part of what noise alone would show…
    noise_floor: float = 0.1
    #: …but that floor takes at most this part of the total variance.
    highest_floor: float = 0.5
    #: The least that a place is taken to vary, relative to the mean place.
    least_spread: float = 0.1


TUNING = Tuning()


def appearance_rounds(setup: Setup, share: float) -> list[list[ViewSpec | SignalSpec]]:
    """Rounds with `share` between them."""
    adjacency = setup.guarantee.adjacency
    gain = SENSITIVITY[adjacency] / one_sided(adjacency)
    shares = {view: part * share for view, part in PARTS.items()}
    tuning = asdict(TUNING) | {"axis_weights": list(TUNING.axis_weights)}
    return [
        [
            ViewSpec(LAYOUT_CENTRE, "mean", shares[LAYOUT_CENTRE], LAYOUT, by_class=False),
            ViewSpec(TRAITS_CENTRE, "mean", shares[TRAITS_CENTRE], TRAITS, radius=TRAITS_RADIUS),
        ],
        [
            ViewSpec(LAYOUT_OFFSET, "layout-offset", shares[LAYOUT_OFFSET], LAYOUT, by_class=False, options=tuning),
            ViewSpec(AMPLITUDES, "layout-amplitudes", shares[AMPLITUDES], LAYOUT, by_class=False, gain=gain),
        ],
        [ViewSpec(LAYOUT_OUTER, "layout-outer", shares[LAYOUT_OUTER], LAYOUT, by_class=False, gain=gain)],
        [ViewSpec(LAYOUT_MEAN, "layout-mean", shares[LAYOUT_MEAN], LAYOUT)],
        [
            ViewSpec(CLASS_MEAN, "class-mean", shares[CLASS_MEAN], APPEARANCE),
            ViewSpec(CLASS_OUTER, "class-outer", shares[CLASS_OUTER], APPEARANCE, gain=gain),
            ViewSpec(SPREAD, "spread", shares[SPREAD], LAYOUT, gain=gain),
        ],
    ]


def _rounds(setup: Setup) -> list[Round]:
    """Appearance runs beside the classifier's first five rounds."""
    appearance = appearance_rounds(setup, 1 - CLASSIFIER_SHARE)
    classifier = classifier_rounds(setup, CLASSIFIER_SHARE)
    return [[*first, *second] for first, second in zip_longest(appearance, classifier, fillvalue=())]


IMAGES = Preset(_rounds, prompt="steered")
