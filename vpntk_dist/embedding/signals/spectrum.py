"""The cosine spectrum, whitened by a public prior."""

from torch import Tensor

from vpntk_dist.embedding.signals.cosines import Cosines


class Fine(Cosines):
    needs = ("cosines",)

    def forward(self, cosines: Tensor) -> Tensor:
        return self.spectrum.fine(cosines)


PLUGIN = Fine
