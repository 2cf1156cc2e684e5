"""DataLens (Wang, Wu, Long, Rimanic, Zhang and Li, 2021).

TopAgg: each teacher keeps the k largest coordinates of its gradient at a generated image, and rounds each to ±1 at
random. The votes are summed and noised, and the signs of the sums that pass a threshold are the answer. A teacher can
reverse all k votes, so the sensitivity is 2√k.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vpntk_dist.methods.rivals.generator import half_side
from vpntk_dist.methods.rivals.mechanism import Mechanism, Rival
from vpntk_dist.methods.rivals.teachers import Teachers, affordable, follow

#: k, as a fraction of the pixels.
KEPT = 0.25
#: The size from which a coordinate's sign is certain.
CLIP = 0.25
#: How far the first answers move a pixel.
STRIDE = 0.4
#: As a multiple of the voters.
NOISE = 1.25
#: As a multiple of the noise.
THRESHOLD = 0.56


def train(mechanism: Mechanism) -> Callable[[Tensor], Tensor]:
    teachers = Teachers(mechanism)
    kept = math.ceil(KEPT * teachers.pixels)
    sensitivity = 2 * math.sqrt(kept)

    def ask(image: Tensor, label: int, fakes: Tensor) -> Tensor:
        votes = tally(teachers.gradients(image, label, fakes), kept, mechanism.secret)
        noisy = mechanism.release_votes(votes, sensitivity)
        return noisy.sign() * (noisy.abs() > THRESHOLD * mechanism.spend.sigma * sensitivity)

    wanted = affordable(mechanism, teachers, NOISE, sensitivity)
    return follow(mechanism, "datalens", wanted, ask, STRIDE)


def tally(gradients: Tensor, kept: int, secret: np.random.Generator) -> Tensor:
    """The sum of the teachers' votes, each with `kept` entries of ±1."""
    places = gradients.abs().topk(kept, sorted=False).indices
    values = gradients.gather(1, places).clamp(-CLIP, CLIP)
    chances = torch.from_numpy(secret.random(values.shape, np.float32)).to(values.device)
    signs = torch.where((2 * chances - 1) * values.abs().amax(1, keepdim=True) < values, 1.0, -1.0)
    return gradients.new_zeros(gradients.shape[1]).index_add(0, places.flatten(), signs.flatten())


RIVAL = Rival(train, steps=500, rate=1, side=half_side)
