"""Unit rows less the released `means`, one after another, and cut to the `leading` coordinates if that is given."""

from torch import Tensor

from vpntk_dist.embedding.recipe import Recipe, SignalSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.signals import Signal
from vpntk_dist.teacher.plan import Part
from vpntk_dist.teacher.standardiser import Standardiser


class Centred(Signal):
    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.standardiser = Standardiser(shapes[0][0], Part(spec.needs[0], tuple(spec.options["means"])))

    def adapt(self, earlier: Release) -> None:
        self.standardiser.read(earlier)

    def forward(self, rows: Tensor) -> Tensor:
        return self.standardiser(rows)[:, : self.spec.options["leading"]]


PLUGIN = Centred
