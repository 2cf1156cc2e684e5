"""DP-MERF (Harder et al., 2021): 10,000 random Fourier features of the pixels."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

_OPTIONS = {"grid": 64, "frequencies": 5000, "variance": 0.165}
PLUGIN = Preset(lambda setup: [[ViewSpec("fourier", "fourier", 1, options=_OPTIONS)]], prompt="convnet")
