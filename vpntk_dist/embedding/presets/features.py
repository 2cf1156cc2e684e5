"""Class means and one covariance of centred DINOv2 features."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

_ROUNDS = [
    [ViewSpec("centre", "mean", 0.03, "pooled", by_class=False)],
    [
        ViewSpec("mean", "mean", 0.4, "pooled", centre="centre"),
        ViewSpec("outer", "outer", 0.55, "pooled", centre="centre", by_class=False),
        ViewSpec("ntk", "ntk", 0.01, "pooled", centre="centre", options={"widths": [64]}),
    ],
]
PLUGIN = Preset(lambda setup: _ROUNDS, prompt="gaussian", size=112, extractor="facebook/dinov2-small", least_side=112)
