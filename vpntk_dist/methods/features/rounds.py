"""Class means and one covariance of centred DINOv2 features, and a classifier standardised by the same views."""

from vpntk_dist.methods.classifier.rounds import Part, head_rounds
from vpntk_dist.release.recipe import Preset, Round, Setup, ViewSpec


def _rounds(setup: Setup) -> list[Round]:
    moments = [
        ViewSpec("mean", "mean", 0.1, "pooled", centre="centre"),
        ViewSpec("outer", "outer", 0.15, "pooled", centre="centre", by_class=False),
        ViewSpec("ntk", "ntk", 0.01, "pooled", centre="centre", options={"widths": [64]}),
    ]
    classifier = head_rounds(setup, 0.7, [Part("pooled", ("centre",), "outer")])
    return [[ViewSpec("centre", "mean", 0.03, "pooled", by_class=False)], moments, *classifier]


FEATURES = Preset(_rounds, prompt="gaussian", size=112, extractor="facebook/dinov2-small", least_side=112)
