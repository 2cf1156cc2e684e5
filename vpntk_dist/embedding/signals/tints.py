"""The pixels, with colour made as strong as brightness."""

from torch import Tensor

from vpntk_dist.embedding.signals.cosines import Cosines


class Tints(Cosines):
    needs = ("cosines",)

    def forward(self, cosines: Tensor) -> Tensor:
        return self.spectrum.tints(cosines)


PLUGIN = Tints
