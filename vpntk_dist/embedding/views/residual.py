"""One step of the teacher: each sample's clipped gradient, at the head that the earlier steps left."""

from torch import Tensor

from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.views import Target, View
from vpntk_dist.teacher.descent import descend
from vpntk_kernels import residual_sums


class Residual(View):
    """Row c of its sums is the gradient of the head's row c, to which every sample adds. They have no derivative."""

    head: Tensor
    class_weights: Tensor

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim, self.clip = self.width, 1.0
        self.register_buffer("head", None)
        self.register_buffer("class_weights", None)

    def adapt(self, earlier: Release) -> None:
        state = descend(earlier, self.width, self.spec.options["step"])
        self.head, self.clip = state.ahead().float(), state.schedule.clip
        self.class_weights = state.weights.float()

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        weights = target.weights * self.class_weights[target.groups]
        return residual_sums(rows, target.groups, weights, self.head, self.clip, backend=target.backend)


PLUGIN = Residual
