"""DP-HP (Vinaroz et al., 2022): Hermite features of each pixel, and of a few pairs of pixels."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

_OPTIONS = {"grid": 64, "order": 20, "variance": 0.15, "offset": 0.5}
_VIEWS = [
    ViewSpec("sum", "hermite", 0.8, options=_OPTIONS),
    ViewSpec("product", "hermite", 0.2, options={**_OPTIONS, "pairs": 10}),
]
PLUGIN = Preset(lambda setup: [_VIEWS], prompt="convnet")
