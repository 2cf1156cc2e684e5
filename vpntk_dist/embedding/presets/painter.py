"""What the painter needs to make pictures: each class's style, its layout, and how its parts look and vary."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

VIEWS = [
    ViewSpec("style_centre", "mean", 0.04, "style", radius=10),
    ViewSpec("style_mean", "mean", 0.06, "style", radius=4, centre="style_centre"),
    ViewSpec("style_outer", "outer", 0.2, "style", radius=4, centre="style_centre"),
    ViewSpec("spectrum", "mean", 0.22, "spectrum"),
    ViewSpec("coarse_centre", "mean", 0.01, "coarse", radius=10, by_class=False),
    ViewSpec("coarse_mean", "mean", 0.14, "coarse", radius=5, centre="coarse_centre"),
    ViewSpec("coarse_outer", "outer", 0.13, "coarse", radius=5, centre="coarse_centre", by_class=False),
    ViewSpec("tints", "moments", 0.07, "tints", options={"grid": 8}),
    ViewSpec("stage0", "moments", 0.03, "stage0", options={"grid": 16}),
    ViewSpec("stage1", "moments", 0.03, "stage1", options={"grid": 8}),
    ViewSpec("stage2", "moments", 0.04, "stage2", by_class=False, options={"grid": 8}),
    ViewSpec("stage3", "moments", 0.03, "stage3", by_class=False, options={"grid": 4}),
]
_ROUNDS = [[view for view in VIEWS if not view.centre], [view for view in VIEWS if view.centre]]
PLUGIN = Preset(lambda setup: _ROUNDS, prompt="painter", extractor="timm/resnet18.a1_in1k", most_classes=200)
