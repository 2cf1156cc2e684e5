"""G-PATE (Long, Wang, Yang, Kailkhura, Zhang, Gunter and Li, 2021).

Each teacher's gradient at a generated image is projected at random, and each coordinate votes for a bin. The answer is
Confident-GNMax's: the bin whose noisy count is highest, if the largest count, noised apart, passes a threshold.
Every query is charged as answered, at the bound that holds whatever the votes are.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vpntk_dist.methods.rivals.generator import half_side
from vpntk_dist.methods.rivals.mechanism import Mechanism, Rival
from vpntk_dist.methods.rivals.teachers import Teachers, affordable, follow

#: A gradient is projected to so many dimensions.
DIMENSIONS = 10
#: In each, the bins divide the range ±`CLIP`.
BINS = 10
CLIP = 0.02
#: How far the first answers move an image of `STRIDE_PIXELS`. Larger ones move by the root of their size.
STRIDE = 1.0
STRIDE_PIXELS = 64
#: The threshold and the counts' noise, as fractions of the voters.
THRESHOLD = 0.5
NOISE = 0.25
#: How much noisier the threshold's test is.
TEST_NOISE = 3
#: In each dimension, a teacher takes a vote from one bin and gives it to another, and moves the largest count by 1.
SENSITIVITY = math.sqrt(DIMENSIONS * (2 + TEST_NOISE**-2))


def train(mechanism: Mechanism) -> Callable[[Tensor], Tensor]:
    teachers = Teachers(mechanism)

    def ask(image: Tensor, label: int, fakes: Tensor) -> Tensor:
        basis = torch.randn(teachers.pixels, DIMENSIONS, device=image.device) / teachers.pixels**0.5
        noisy = mechanism.release_votes(tally(teachers.gradients(image, label, fakes, basis)), SENSITIVITY)
        counts, largest = noisy.split([BINS, 1], 1)
        confident = largest[:, 0] * TEST_NOISE >= THRESHOLD * teachers.voters[label]
        bin_centres = (counts.argmax(1) + 0.5) * 2 / BINS - 1
        return basis @ (confident * bin_centres)

    wanted = affordable(mechanism, teachers, NOISE, SENSITIVITY)
    return follow(mechanism, "g-pate", wanted, ask, STRIDE * (teachers.pixels / STRIDE_PIXELS) ** 0.5)


def tally(gradients: Tensor) -> Tensor:
    """For each dimension, the bins' counts and then the largest of them over `TEST_NOISE`."""
    bins = ((gradients.nan_to_num() / CLIP + 1) * BINS / 2).clamp(0, BINS - 1).long().T
    counts = bins.new_zeros(DIMENSIONS, BINS).scatter_add(1, bins, torch.ones_like(bins)).double()
    return torch.cat([counts, counts.amax(1, keepdim=True) / TEST_NOISE], 1)


RIVAL = Rival(train, steps=2000, rate=1, side=half_side)
