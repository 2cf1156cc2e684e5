"""The rivals' secret randomness: samples, partitions and noise, and no more of it than the ledger was charged for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vpntk_dist.privacy.accountant import Spend, calibrate
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_dist.privacy.noise import add_noise, secret_generator

#: The parts of 1/σ² that buy the class counts, and the mean of features.
COUNT_SHARE = 0.02
MEAN_SHARE = 0.05
#: Covers the rounding of a float64 norm and of the sum that follows.
SHRINK = 1 - 1e-9
#: Rows that are held in float64 at once.
_ROWS = 4096


@dataclass(frozen=True)
class PrivateRows:
    """The readable images: uint8 pixels [n, channels, side, side] or features [n, d]. On the CPU."""

    values: Tensor
    labels: Tensor
    #: Equal for the images of one unit.
    units: np.ndarray
    classes: int


def calibrate_spends(guarantee: Guarantee, rate: float, steps: int, mean: bool = False) -> list[Spend]:
    """What the counts, the mean if it is wanted, and the training may spend."""
    shares = [COUNT_SHARE, MEAN_SHARE] if mean else [COUNT_SHARE]
    first = [Spend(guarantee.sigma / math.sqrt(share)) for share in shares]
    return [*first, calibrate(guarantee, rate, steps, first)]


def clipped(rows: Tensor) -> Tensor:
    """Each row in float64, shortened to a norm of at most 1. A row that is not finite becomes 0."""
    rows = rows.double()
    norms = rows.norm(dim=1, keepdim=True)
    return torch.where(norms.isfinite(), rows * (SHRINK / norms.clamp_min(1)), 0)


class Mechanism:
    """Making one releases the class counts, so the ledger is charged first."""

    def __init__(self, rows: PrivateRows, spends: Sequence[Spend], adjacency: str, device: torch.device) -> None:
        self.rows = rows
        self.device = device
        self.secret = secret_generator()
        counting, *self._centring, self.spend = spends
        self._sensitivity = SENSITIVITY[adjacency]
        self._drawn = 0
        self._sampled = False
        _, self._unit_of, self._sizes = np.unique(rows.units, return_inverse=True, return_counts=True)
        self._by_unit = self._unit_of.argsort(kind="stable")
        self._starts = self._sizes.cumsum() - self._sizes
        exact = np.bincount(rows.labels.numpy(), SHRINK / self._sizes[self._unit_of], rows.classes)
        noise_std = counting.sigma * self._sensitivity
        noisy = torch.from_numpy(add_noise(exact, noise_std))
        #: Noisy units in each class, floored at their noise. The only sizes that a method may know.
        self.counts = noisy.clamp_min(max(1, noise_std)).float().to(device)

    @property
    def noise_std(self) -> float:
        """The noise of a step to which one unit adds at most 1."""
        return self.spend.sigma * self._sensitivity

    def mean(self) -> Tensor:
        """The noisy mean of the clipped features, with each unit weighing 1. There is one only."""
        noise_std = self._centring.pop().sigma * self._sensitivity
        total = torch.zeros(1, dtype=torch.float64)
        weights = torch.from_numpy(1 / self._sizes[self._unit_of])
        for values, parts in zip(self.rows.values.split(_ROWS), weights.split(_ROWS), strict=True):
            total = total + parts @ clipped(values)
        return torch.from_numpy(add_noise(total.numpy(), noise_std)).float().to(self.device) / self.counts.sum()

    def sample(self) -> tuple[Tensor, Tensor]:
        """A fresh Poisson sample of the units, with one image of each: their values and labels. It may be empty."""
        units = np.flatnonzero(self.secret.random(len(self._sizes)) < self.spend.rate)
        chosen = torch.from_numpy(self._by_unit[self._starts[units] + self.secret.integers(self._sizes[units])])
        self._sampled = True
        return self.rows.values[chosen].to(self.device), self.rows.labels[chosen].to(self.device)

    def partition(self, parts: int) -> Tensor:
        """Each row's part. Units are placed independently, so that changing one changes one part."""
        return torch.from_numpy(self.secret.integers(parts, size=len(self._sizes))[self._unit_of])

    def respace(self, steps: int) -> None:
        """Spread the same 1/σ² over another number of steps, which released values may choose."""
        if self.spend.rate < 1 or self._drawn:
            raise RuntimeError("Only steps that read every unit can be respaced, and only before the first.")
        self.spend = replace(self.spend, sigma=self.spend.sigma * math.sqrt(steps / self.spend.steps), steps=steps)

    def release(self, value: Tensor, bound: float = 1) -> Tensor:
        """One step's noisy value. One more unit in the last sample must move it by at most `bound`."""
        if self.spend.rate < 1 and not self._sampled:
            raise RuntimeError("Each step needs a sample of its own.")
        self._sampled = False
        return self._noisy(value, self.noise_std * bound)

    def release_votes(self, votes: Tensor, sensitivity: float) -> Tensor:
        """One step's noisy votes, which one teacher can move by `sensitivity`, under either adjacency."""
        if self.spend.rate < 1:
            raise RuntimeError("Teachers remember their images, so sampling does not protect their votes.")
        return self._noisy(votes, self.spend.sigma * sensitivity)

    def _noisy(self, value: Tensor, noise_std: float) -> Tensor:
        if self._drawn >= self.spend.steps:
            raise RuntimeError("Every step that was paid for has been taken.")
        self._drawn += 1
        return torch.from_numpy(add_noise(value.detach().cpu().numpy(), noise_std)).float().to(self.device)


@dataclass(frozen=True)
class Rival:
    #: From the mechanism to a function that draws images in [−1, 1] for labels, or for a classifier maps features
    #: to logits, as an `nn.Module`.
    train: Callable[[Mechanism], Callable[[Tensor], Tensor]]
    steps: int
    #: The chance that a step reads a unit. It is fixed, since one that followed the set's size would reveal it.
    rate: float
    #: From `--size` to the side at which it reads and draws images. None for a classifier, which reads features.
    side: Callable[[int], int] | None
    #: Its memory and time grow with the number of classes.
    most_classes: int = 100
    #: How many images of each class it makes, if it cannot make more.
    per_class: int | None = None
    #: The optional package that it needs, which is also the name of the extra.
    extra: str | None = None
