"""Class means and one covariance of centred DINOv2 features, and a classifier standardised by the same views."""

from vpntk_dist.classifier.rounds import Part, head_rounds
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.release.recipe import BICUBIC, Preset, Round, Setup, ViewSpec

CENTRE = "centre"
MEAN = "mean"
OUTER = "outer"
NTK = "ntk"
SHARES = {CENTRE: 0.03, MEAN: 0.1, OUTER: 0.15, NTK: 0.01}
CLASSIFIER_SHARE = 0.7
SIDE = 224
NTK_WIDTH = 64


def _rounds(setup: Setup) -> list[Round]:
    centre = [ViewSpec(CENTRE, "mean", SHARES[CENTRE], POOLED, by_class=False)]
    moments = [
        ViewSpec(MEAN, "mean", SHARES[MEAN], POOLED, centre=CENTRE),
        ViewSpec(OUTER, "outer", SHARES[OUTER], POOLED, centre=CENTRE, by_class=False),
        ViewSpec(NTK, "ntk", SHARES[NTK], POOLED, centre=CENTRE, options={"widths": [NTK_WIDTH]}),
    ]
    classifier = head_rounds(setup, CLASSIFIER_SHARE, [Part(POOLED, (CENTRE,), OUTER)])
    return [centre, moments, *classifier]


FEATURES = Preset(_rounds, prompt="gaussian", size=SIDE, extractor="facebook/dinov2-small", enlarging=BICUBIC)
