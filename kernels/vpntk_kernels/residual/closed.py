"""The sum of clipped residual gradients as one graph, for `torch.compile`."""

import torch
from torch import Tensor

from vpntk_kernels.residual.twin import coefficients


def sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> tuple[Tensor, Tensor]:
    """The sums, and which rows they hold."""
    x = x.float()
    scaled, used = coefficients(x @ head.T, x.double().square().sum(1), labels, weights, clip)
    return scaled.T @ torch.where(used[:, None], x, 0), used
