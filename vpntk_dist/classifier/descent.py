"""The linear head, from a release's noisy gradients: Nesterov's method, with a step size that sets itself."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.classifier.rounds import design_of, step_name
from vpntk_dist.release.release import Release

#: The step size grows by the first while successive gradients agree, and shrinks by the second where they oppose.
FASTER = 1.25
SLOWER = 2.0
#: The first step size, times the largest class's share.
START = 8.0


class Descent:
    def __init__(self, release: Release, width: int) -> None:
        self.schedule = schedule = design_of(release.recipe).schedule
        counts = release.counts()
        noise = release.noise(step_name(0)) / math.sqrt(schedule.steps)
        #: What each class's samples are multiplied by. It is at most 1.
        self.weights = (max(schedule.evenness * float(counts.min()), schedule.least_units * noise) / counts).clamp_max(
            1
        )
        #: The part of the head's logits that comes from the classes' sizes, as weighted.
        self.prior = log_prior(release) + self.weights.log()
        counts = counts * self.weights
        self.count = float(counts.sum())
        self.taken = 0
        self.head = torch.zeros(len(counts), width, dtype=torch.float64)
        self.head[:, -1] = self.prior / schedule.constant
        self.velocity, self.last, self.total = (torch.zeros_like(self.head) for _ in range(3))
        self.largest_rate = schedule.logit_noise * (1 - schedule.momentum) * self.count / (noise * schedule.steps)
        # The loss curves less along a class's row, the smaller the class is.
        self.rate = min(self.largest_rate, START / float(counts.max() / counts.sum()))
        self.window = math.ceil(schedule.averaged * schedule.steps)

    def ahead(self) -> Tensor:
        """Where the next gradient is taken."""
        return self.head + self.schedule.momentum * self.velocity

    def finished(self, prior: Tensor | float) -> Tensor:
        """The mean head of the last steps, with `prior` in place of the one that it was trained under."""
        head = self.total / self.window
        head[:, -1] += (prior - self.prior) / self.schedule.constant
        return head

    def step(self, release: Release) -> None:
        name = step_name(self.taken)
        gradient = release.sums[name] / (release.recipe.view(name).scale * self.count)
        # A true gradient sums to zero over the classes, so what does not is noise.
        gradient = gradient - gradient.mean(0)
        agreement = float(F.cosine_similarity(gradient.flatten(), self.last.flatten(), 0, 1e-30))
        self.rate = min(self.largest_rate, self.rate * (FASTER if agreement > 0 else SLOWER**agreement))
        self.velocity = self.schedule.momentum * self.velocity - self.rate * gradient
        self.head = self.head + self.velocity
        self.last = gradient
        self.taken = self.taken + 1
        if self.taken > self.schedule.steps - self.window:
            self.total += self.head


def descend(release: Release, width: int, steps: int | None = None) -> Descent:
    """The state after so many steps, or after all. Successive rounds go on from the last state."""
    steps = design_of(release.recipe).schedule.steps if steps is None else steps
    state = release.memo.get(Descent)
    if state is None or state.taken > steps:
        state = release.memo[Descent] = Descent(release, width)
    while state.taken < steps:
        state.step(release)
    return state


def log_prior(release: Release) -> Tensor:
    """Each class's logarithmic share, with counts raised by their noise so that no class is ruled out by chance."""
    logs = (release.counts() + release.noise("count")).log()
    return logs - logs.mean()
