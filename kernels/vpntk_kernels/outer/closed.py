"""The sums of outer products as one graph, for `torch.compile`."""

import math

import torch
from torch import Tensor

from vpntk_kernels.products.closed import class_sums
from vpntk_kernels.rounding import reciprocal, shrunk


def sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The sums, and which rows they hold."""
    ratio = reciprocal(x.double().square().sum(1).clamp_min(1).sqrt())
    scale = shrunk(weights, labels, classes, ratio > 0).float()
    u = torch.where(scale[:, None] > 0, x * ratio[:, None], 0)
    i, j = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
    squares = class_sums(u * scale[:, None], u, labels, scale > 0, classes)
    return squares[:, i, j] * torch.where(i == j, 1.0, math.sqrt(2)), scale > 0
