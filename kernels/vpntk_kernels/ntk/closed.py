"""The NTK sums as one graph, for `torch.compile`."""

import torch
from torch import Tensor

from vpntk_kernels.ntk import twin
from vpntk_kernels.ntk.network import Operands
from vpntk_kernels.products.closed import class_sums
from vpntk_kernels.rounding import LARGEST_NTK_SQUARE, shrunk


def sums(
    x: Tensor, labels: Tensor, weights: Tensor, network: Operands, classes: int, surrogate: float
) -> tuple[Tensor, Tensor]:
    """The sums, and which rows they hold."""
    x = x.float()
    layers = twin.layers(x, *twin.factors(twin.preactivate(x, network), network, surrogate), network)
    squares = torch.stack([factor.double().square().sum(1) for layer in layers for factor in layer])
    norm_square = (squares[0::2] * (squares[1::2] + 1)).sum(0)
    usable = (norm_square <= LARGEST_NTK_SQUARE) & (squares <= LARGEST_NTK_SQUARE).all(0)
    scale = torch.where(usable, shrunk(weights, labels, classes, usable) * norm_square.rsqrt(), 0).float()
    used = scale > 0
    selector = (torch.arange(classes, device=x.device)[:, None] == labels).float()
    blocks = []
    for g, a in layers:
        left, right = torch.where(used[:, None], g * scale[:, None], 0), torch.where(used[:, None], a, 0)
        blocks += [class_sums(left, right, labels, used, classes).flatten(1), selector @ left]
    return torch.cat(blocks, 1), used
