"""The five rounds that describe how the classes look. Each spends its share where the ones before it found signal."""

from itertools import zip_longest

from vpntk_dist.engine.views import one_sided
from vpntk_dist.methods.classifier.rounds import classifier_rounds
from vpntk_dist.privacy.calibration import SENSITIVITY
from vpntk_dist.release.recipe import Preset, Round, Setup, SignalSpec, ViewSpec

LAYOUT, TRAITS, APPEARANCE = "layout", "traits", "appearance"
LAYOUT_CENTRE, TRAITS_CENTRE, LAYOUT_OFFSET = "layout_centre", "traits_centre", "layout_offset"
AMPLITUDES, LAYOUT_OUTER, LAYOUT_MEAN = "layout_amplitudes", "layout_outer", "layout_mean"
CLASS_MEAN, CLASS_OUTER, SPREAD = "class_mean", "class_outer", "spread"


def appearance_rounds(setup: Setup, share: float) -> list[list[ViewSpec | SignalSpec]]:
    """Rounds with `share` between them."""
    adjacency = setup.guarantee.adjacency
    gain = SENSITIVITY[adjacency] / one_sided(adjacency)
    return [
        [
            ViewSpec(LAYOUT_CENTRE, "mean", 0.03 * share, LAYOUT, by_class=False),
            ViewSpec(TRAITS_CENTRE, "mean", 0.06 * share, TRAITS, radius=10),
        ],
        [
            ViewSpec(LAYOUT_OFFSET, "layout-offset", 0.03 * share, LAYOUT, by_class=False),
            ViewSpec(AMPLITUDES, "layout-amplitudes", 0.03 * share, LAYOUT, by_class=False, gain=gain),
        ],
        [ViewSpec(LAYOUT_OUTER, "layout-outer", 0.18 * share, LAYOUT, by_class=False, gain=gain)],
        [ViewSpec(LAYOUT_MEAN, "layout-mean", 0.3 * share, LAYOUT)],
        [
            ViewSpec(CLASS_MEAN, "class-mean", 0.1 * share, APPEARANCE),
            ViewSpec(CLASS_OUTER, "class-outer", 0.24 * share, APPEARANCE, gain=gain),
            ViewSpec(SPREAD, "spread", 0.03 * share, LAYOUT, gain=gain),
        ],
    ]


# The default: a classifier that knows where the classes part, and a model of what each looks like.
CLASSIFIER_SHARE = 0.7


def _rounds(setup: Setup) -> list[Round]:
    both = zip_longest(
        appearance_rounds(setup, 1 - CLASSIFIER_SHARE), classifier_rounds(setup, CLASSIFIER_SHARE), fillvalue=()
    )
    return [[*appearance, *classifier] for appearance, classifier in both]


IMAGES = Preset(_rounds, prompt="steered")
