"""Class means and one covariance of centred DINOv2 features, and a classifier standardised by the same views."""

from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.methods.classifier.rounds import Part, head_rounds
from vpntk_dist.release.recipe import Preset, Round, Setup, ViewSpec

CENTRE = "centre"
MEAN = "mean"
OUTER = "outer"
CLASSIFIER_SHARE = 0.7
SIDE = 112


def _rounds(setup: Setup) -> list[Round]:
    centre = [ViewSpec(CENTRE, "mean", 0.03, POOLED, by_class=False)]
    moments = [
        ViewSpec(MEAN, "mean", 0.1, POOLED, centre=CENTRE),
        ViewSpec(OUTER, "outer", 0.15, POOLED, centre=CENTRE, by_class=False),
        ViewSpec("ntk", "ntk", 0.01, POOLED, centre=CENTRE, options={"widths": [64]}),
    ]
    classifier = head_rounds(setup, CLASSIFIER_SHARE, [Part(POOLED, (CENTRE,), OUTER)])
    return [centre, moments, *classifier]


FEATURES = Preset(_rounds, prompt="gaussian", size=SIDE, extractor="facebook/dinov2-small", least_side=SIDE)
