"""An image's colour and texture, wherever things lie in it."""

from torch import Tensor

from vpntk_dist.embedding.signals.layout import Layout


class Traits(Layout):
    def forward(self, images: Tensor) -> Tensor:
        return self.canvas.traits(images)


PLUGIN = Traits
