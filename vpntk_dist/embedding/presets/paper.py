"""VP-NTK as published: the NTK of pooled ResNet-18 features."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

PLUGIN = Preset(
    lambda setup: [[ViewSpec("ntk", "ntk", 1, "pooled", options={"widths": [800]})]],
    prompt="shift",
    size=256,
    extractor="timm/resnet18.a1_in1k",
)
