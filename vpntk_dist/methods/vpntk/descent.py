"""The loop of `sample`: Adam on the prompts of one block of images, from coarse grids to fine ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vpntk_dist.common.monitor import is_profiling
from vpntk_dist.engine.fitting.graphed import as_graph
from vpntk_dist.methods.vpntk.goal import Loss
from vpntk_dist.methods.vpntk.painting import Painting

COARSEST_GRID = 4
ADAM_BETAS = (0.8, 0.95)
ADAM_EPS = 1e-12


@dataclass(frozen=True)
class Pace:
    """Saved with each model, so that its samples never change."""

    #: Steps for each pixel of the side, at `--effort 1`.
    steps: float = 1.5
    #: In units of an image's contrast. It falls to zero over the second half of the steps.
    rate: float = 0.21
    #: The side of the starting images' layout. Coarser grids move less, since the start is right there already.
    layout: int = 32
    #: A grid of half the side moves this much, beside the next finer one.
    damping: float = 0.8
    #: A grid finer than the layout rests for this part of the steps, for each time that it doubles the side.
    wait: float = 0.15

    def rate_of(self, grid: int, side: int, progress: float) -> float:
        octaves = math.log2(grid / min(side, self.layout))
        if progress < self.wait * octaves:
            return 0.0
        return self.rate * self.damping ** max(0.0, -octaves) * min(1.0, 2 * (1 - progress))


class Descent:
    """For blocks of one size. Its tensors stay in place, so that a GPU can replay each step as a CUDA graph."""

    def __init__(self, painting: Painting, loss: Loss, pace: Pace, rows: int, device: torch.device) -> None:
        self.painting = painting
        self.loss = loss
        self.pace = pace
        side = painting.side
        sides = [COARSEST_GRID << octave for octave in range(math.ceil(math.log2(side / COARSEST_GRID)))]
        shapes = [(rows, painting.channels, grid, grid) for grid in (*sides, side)]
        self.grids = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
        self.starts = torch.zeros(rows, 3, side, side, device=device)
        self.units, self.ceiling = painting.limits(self.starts)
        self.labels = torch.zeros(rows, dtype=torch.int64, device=device)
        self.noise = torch.zeros(rows, sum(loss.noise_sizes), device=device)
        self.weights = torch.full((rows,), 1 / rows, device=device)
        self.replay = None
        if device.type == "cuda" and not is_profiling():
            self.replay = as_graph(self.backward, self._optimizer())

    def run(
        self, starts: Tensor, warm: Tensor, labels: Tensor, noise: Tensor, steps: int, report: Callable[..., None]
    ) -> Tensor:
        """The images after so many steps from the prompts `warm`. `noise` is what their targets are drawn from."""
        self._load(starts, warm, labels, noise)
        optimizer = self._optimizer()
        for step in range(steps):
            for group, grid in zip(optimizer.param_groups, self.grids, strict=True):
                group["lr"] = self.pace.rate_of(grid.shape[-1], self.painting.side, step / steps)
            self.noise[:, noise.shape[1] :].normal_()
            if self.replay is None:
                optimizer.zero_grad()
            loss = (self.replay or self.backward)()
            optimizer.step()
            report((step + 1) / steps, loss=loss)
        with torch.no_grad():
            return self._images()

    def backward(self) -> Tensor:
        loss = self.loss(self.loss.embed(self._images(), self.labels, self.noise, self.weights))
        loss.backward()
        return loss.detach()

    def _images(self) -> Tensor:
        return self.painting(self.starts, self.grids, self.units, self.ceiling)

    def _optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([{"params": [grid]} for grid in self.grids], betas=ADAM_BETAS, eps=ADAM_EPS)

    @torch.no_grad()
    def _load(self, starts: Tensor, warm: Tensor, labels: Tensor, noise: Tensor) -> None:
        units, ceiling = self.painting.limits(starts)
        self.starts.copy_(starts)
        self.units.copy_(units)
        self.ceiling.copy_(ceiling)
        self.labels.copy_(labels)
        self.noise[:, : noise.shape[1]] = noise
        for grid in self.grids:
            grid.zero_()
        self.grids[-1].copy_(warm)
