"""The factors of a network's per-sample gradient, in PyTorch.

Layer l's gradient is g_l·[a_l; 1]ᵀ, where a_l is its input and g_l the gradient of the summed outputs with respect to
its pre-activation z_l. With v the output layer's column sums, the last hidden layer has

    g = 1[z > 0] ⊙ v                                                      without LayerNorm
    g = 1[z > 0] ⊙ (v − mean(v) − ĥ·mean(v ⊙ ĥ)) / √(var(h) + eps)        with ĥ = LayerNorm(h)

and the layer before it has g₁ = 1[z₁ > 0] ⊙ (g₂·W₂).
"""

import math

import torch
from torch import Tensor

from vpntk_kernels.ntk.network import LAYER_NORM_EPS, Operands
from vpntk_kernels.products.twin import class_sums
from vpntk_kernels.rounding import LARGEST_NTK_SQUARE, shrunk


def preactivate(x: Tensor, network: Operands) -> Tensor:
    """z₁ [n, width] in fp32."""
    return torch.addmm(network.biases[0], x.float(), network.weights[0].float().T)


def factors(z: Tensor, network: Operands, surrogate: float = 0.0) -> tuple[list[Tensor], list[Tensor]]:
    """From z₁, each hidden layer's g and each later layer's input a. Autograd can differentiate both."""
    masks = [_mask(z, surrogate)]
    inputs = [z.relu()]
    if len(network.weights) == 2:
        z = torch.addmm(network.biases[1], inputs[0], network.weights[1].T)
        masks.append(_mask(z, surrogate))
        inputs.append(z.relu())
    v = network.readout
    if network.layer_norm:
        centred = inputs[-1] - inputs[-1].mean(1, keepdim=True)
        spread = (centred.square().mean(1, keepdim=True) + LAYER_NORM_EPS).rsqrt()
        inputs[-1] = centred * spread
        v = (v - v.mean() - inputs[-1] * (v * inputs[-1]).mean(1, keepdim=True)) * spread
    slopes = [masks[-1] * v]
    if len(network.weights) == 2:
        slopes.insert(0, masks[0] * (slopes[0] @ network.weights[1]))
    return slopes, inputs


def layers(x: Tensor, slopes: list[Tensor], inputs: list[Tensor], network: Operands) -> list[tuple[Tensor, Tensor]]:
    """(g, a) for every layer, the output layer included."""
    last = x.new_full((len(x), 1), math.sqrt(network.outputs), dtype=torch.float32)
    return list(zip([*slopes, last], [x, *inputs], strict=True))


def _mask(z: Tensor, surrogate: float) -> Tensor:
    """1[z > 0], with the derivative of sigmoid(surrogate·z) if the surrogate is positive."""
    step = z.detach().sign().clamp_min_(0)
    if not surrogate:
        return step
    soft = torch.sigmoid(surrogate * z)
    return step + (soft - soft.detach())


def closed(
    x: Tensor, labels: Tensor, weights: Tensor, network: Operands, classes: int, surrogate: float
) -> tuple[Tensor, Tensor]:
    """The sums as one graph for `torch.compile`, and which rows they hold."""
    x = x.float()
    pairs = layers(x, *factors(preactivate(x, network), network, surrogate), network)
    squares = torch.stack([factor.double().square().sum(1) for layer in pairs for factor in layer])
    norm_square = (squares[0::2] * (squares[1::2] + 1)).sum(0)
    usable = (norm_square <= LARGEST_NTK_SQUARE) & (squares <= LARGEST_NTK_SQUARE).all(0)
    scale = torch.where(usable, shrunk(weights, labels, classes, usable) * norm_square.rsqrt(), 0).float()
    used = scale > 0
    selector = (torch.arange(classes, device=x.device)[:, None] == labels).float()
    blocks = []
    for g, a in pairs:
        left = torch.where(used[:, None], g * scale[:, None], 0)
        right = torch.where(used[:, None], a, 0)
        blocks += [class_sums(left, right, labels, used, classes).flatten(1), selector @ left]
    return torch.cat(blocks, 1), used
