"""The paper's random label mapping."""

import numpy as np
import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError

from .base import Generator


def map_labels(generator: Generator, classes: int, seed: int) -> Tensor:
    """Give each private class a generator class of its own, at random from the public seed.

    Returns int64 `[classes]` on the CPU: all zeros for an unconditional generator.
    """
    if generator.classes is None:
        return torch.zeros(classes, dtype=torch.int64)
    if classes > generator.classes:
        raise UserError(
            f"The release has {classes} classes but the generator has only {generator.classes}, and each private class "
            f"needs its own. Choose a --generator with at least {classes} classes, or an unconditional one, "
            "such as a flat folder of images."
        )
    # NumPy keeps RandomState's stream fixed, so a seed names the same mapping under every version.
    order = np.random.RandomState(seed % 2**32).permutation(generator.classes)
    return torch.from_numpy(order[:classes]).long()
