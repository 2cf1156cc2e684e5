"""The sums of clipped rows and of moments as one graph, for `torch.compile`: a product with the one-hot labels."""

import math

import torch
from torch import Tensor

from vpntk_kernels.rounding import reciprocal, shrunk


def sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int, orders: int) -> tuple[Tensor, Tensor]:
    """The sums, and which rows they hold."""
    squares = x.double().square()
    if orders == 1:
        ratios = reciprocal(squares.sum(1).clamp_min(1).sqrt())[None]
    else:
        ratios = reciprocal(torch.stack([squares.sum(1).sqrt(), squares.square().sum(1).sqrt().sqrt()]))
    scale = (shrunk(weights, labels, classes, (ratios > 0).all(0)) / math.sqrt(orders)).float()
    selector = torch.where(torch.arange(classes, device=x.device)[:, None] == labels, scale, 0)
    rows = torch.where(scale[:, None] > 0, x.float(), 0)
    return torch.cat([selector @ (rows * ratios[k, :, None]) ** (k + 1) for k in range(orders)], 1), scale > 0
