"""About sixteen numbers for an image's colour and texture."""

from torch import Tensor

from vpntk_dist.embedding.recipe import Recipe, SignalSpec
from vpntk_dist.embedding.signals import Signal
from vpntk_dist.embedding.spectrum import Spectrum
from vpntk_dist.embedding.style import Style


class StyleSignal(Signal):
    needs = ("cosines",)

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.style = Style(Spectrum(recipe.size))

    def forward(self, cosines: Tensor) -> Tensor:
        return self.style(cosines)


PLUGIN = StyleSignal
