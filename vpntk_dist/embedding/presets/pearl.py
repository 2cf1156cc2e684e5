"""PEARL (Liew et al., 2022): the characteristic function of the pixels, which a critic reweights during the fit."""

from vpntk_dist.embedding.recipe import Preset, ViewSpec

_OPTIONS = {"grid": 64, "frequencies": 1500, "variance": 0.165}
PLUGIN = Preset(lambda setup: [[ViewSpec("fourier", "fourier", 1, options=_OPTIONS)]], prompt="critic")
