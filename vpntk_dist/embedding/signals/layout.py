"""Where things are in an image, whatever its colour and contrast."""

from torch import Tensor

from vpntk_dist.appearance.canvas import Canvas
from vpntk_dist.embedding.recipe import Recipe, SignalSpec
from vpntk_dist.embedding.signals import Signal


class Layout(Signal):
    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.canvas = Canvas(recipe.size, recipe.channels)

    def forward(self, images: Tensor) -> Tensor:
        return self.canvas.layout(images)


PLUGIN = Layout
