"""The rows that the teacher's head reads. The options are a `Design`."""

from torch import Tensor

from vpntk_dist.embedding.recipe import Recipe, SignalSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.signals import Signal
from vpntk_dist.teacher.plan import design_of
from vpntk_dist.teacher.rows import Rows


class TeacherRows(Signal):
    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.rows = Rows(design_of(recipe), [shape[0] for shape in shapes])

    def adapt(self, earlier: Release) -> None:
        self.rows.read(earlier)

    def forward(self, *signals: Tensor) -> Tensor:
        return self.rows(*signals)


PLUGIN = TeacherRows
