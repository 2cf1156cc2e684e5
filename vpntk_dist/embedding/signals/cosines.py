"""The pixels' whole cosine spectrum, on one brightness axis and two colour axes."""

from torch import Tensor

from vpntk_dist.embedding.recipe import Recipe, SignalSpec
from vpntk_dist.embedding.signals import Signal
from vpntk_dist.embedding.spectrum import Spectrum


class Cosines(Signal):
    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.spectrum = Spectrum(recipe.size)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.spectrum.from_images(pixels.float().expand(-1, 3, -1, -1))


PLUGIN = Cosines
