"""DP-NTK (Yang et al., 2023): the NTK of the pixels, for a network of width 800 with a LayerNorm."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

_OPTIONS = {"grid": 64, "widths": [800], "outputs": 10, "layer_norm": True}
PLUGIN = Preset(lambda setup: [[ViewSpec("ntk", "ntk", 1, radius=1, options=_OPTIONS)]], prompt="convnet")
