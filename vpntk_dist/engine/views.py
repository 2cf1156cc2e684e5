"""Maps from a sample to a vector of norm at most 1, summed by class: the base class, and those of general use."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.tensors import Tensors
from vpntk_dist.privacy.calibration import SENSITIVITY
from vpntk_dist.release.recipe import ViewSpec
from vpntk_dist.release.release import Release
from vpntk_kernels import mean_sums, moment_sums, outer_sums


@dataclass(frozen=True)
class Target:
    """Where rows go: row i is added to sum `groups[i]` of `count`, with a weight in [0, 1]."""

    groups: Tensor
    weights: Tensor
    count: int
    backend: str
    #: The steepness of the sigmoid that stands in for a ReLU's mask in the backward pass.
    surrogate: float = 0.0
    #: Each row's class, for a view that needs it apart from the row's group.
    labels: Tensor | None = None
    #: What an NTK view rounds its rows to.
    dtype: torch.dtype = torch.float32


class View(nn.Module):
    """Subclasses set `dim`, and end `sums` with a kernel that bounds each row's norm as computed.

    The option `grid` averages a map down to at most that side.
    """

    #: Whether a prompt can match it: its sums have a derivative in the sample.
    matched: ClassVar[bool] = True
    #: Whether `sums` takes any number of rows, fp16 too, and adds its blocks in float64 by itself. What a row adds
    #: may not depend on that number. A round of such views is one call over all the rows that a rank holds.
    unbatched: ClassVar[bool] = False
    dim: int
    centre: Tensor | None

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        """`shape` is that of one sample's signal, and `seed` is the public seed."""
        super().__init__()
        self.spec = spec
        self.register_buffer("centre", None)
        if len(shape) == 3 and "grid" in spec.options:
            shape = (shape[0], *(min(side, spec.options["grid"]) for side in shape[1:]))
        self.shape = shape
        self.width = math.prod(shape)

    def adapt(self, earlier: Release) -> None:
        """Called once, before its round, with the noisy sums of the rounds before that. It may not change `dim`."""
        if self.spec.centre is not None:
            self.centre = earlier.centre(self.spec.centre).float()

    def sensitivity(self, adjacency: str) -> float:
        """How far one unit can move its sums. The default holds for any rows of norm at most 1."""
        return SENSITIVITY[adjacency]

    def pinned(self) -> Tensors:
        """Public weights that the seed does not fix. The release stores them, and `restore` gets them back."""
        return {}

    def restore(self, pinned: Tensors) -> None:
        pass

    def rows(self, signal: Tensor, labels: Tensor) -> Tensor:
        """The signal as [n, width], less the centre."""
        if signal.shape[1:] != self.shape:
            signal = F.adaptive_avg_pool2d(signal, (self.shape[1], self.shape[2]))
        rows = signal.flatten(1)
        if self.spec.centre is None:
            return rows
        assert self.centre is not None, "the centre has not been released"
        return rows - (self.centre[labels] if len(self.centre) > 1 else self.centre)

    def scaled(self, rows: Tensor) -> Tensor:
        if self.spec.radius is None:
            return unit(rows)
        return rows if self.spec.radius == 1 else rows / self.spec.radius

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        """fp32 [target.count, dim], differentiable in `rows`."""
        raise NotImplementedError


def one_sided(adjacency: str) -> float:
    """The sensitivity of rows that never point apart: where a·b ≥ 0, ‖a − b‖² ≤ 2."""
    return math.sqrt(2) if adjacency == "replace" else 1.0


def unit(rows: Tensor) -> Tensor:
    return F.normalize(rows.to(torch.float32), dim=-1)


class Count(View):
    """The number of units in each class."""

    matched = False
    dim = 1

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        ones = target.weights.new_ones(len(target.weights), 1)
        return mean_sums(ones, target.groups, target.weights, target.count, backend=target.backend)


class Mean(View):
    """First moments: the row itself, clipped to the unit ball."""

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = self.width

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        return mean_sums(self.scaled(rows), target.groups, target.weights, target.count, backend=target.backend)


class Outer(View):
    """Second moments: the clipped row's outer product with itself, as a packed triangle."""

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = self.width * (self.width + 1) // 2

    def sensitivity(self, adjacency: str) -> float:
        return one_sided(adjacency)

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        return outer_sums(self.scaled(rows), target.groups, target.weights, target.count, backend=target.backend)


class Moments(View):
    """The first and second moment of each channel at each position of a map, each normalised as a block."""

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        self.dim = 2 * self.width

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        return moment_sums(rows, target.groups, target.weights, target.count, backend=target.backend)
