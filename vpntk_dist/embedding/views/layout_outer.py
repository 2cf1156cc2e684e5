"""The second moment of a layout's departure from the centre, in the coefficients that vary most."""

import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.appearance.estimates import Estimates, coefficient_count
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.views.outer import Outer


class LayoutOuter(Outer):
    """Its size is fixed in advance. Where the noise allows fewer coefficients, zeros take the others' places."""

    chosen: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, (coefficient_count(shape[0]),), seed)
        self.shape = shape
        self.register_buffer("chosen", None)

    def adapt(self, earlier: Release) -> None:
        estimates = Estimates(earlier)
        self.centre, self.chosen = estimates.centre[:, estimates.chosen].float(), estimates.chosen

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        assert self.centre is not None
        return F.pad(signal.index_select(1, self.chosen) - self.centre, (0, self.width - len(self.chosen)))


PLUGIN = LayoutOuter
