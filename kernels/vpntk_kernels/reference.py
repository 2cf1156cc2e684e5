"""The definitions, one row at a time, in float64, through autograd. Slow, and shared by the tests and the benchmark.

Each function takes the arguments of its namesake and is differentiable with respect to `x`. There is no shrink here
and no care for hostile rows: these say what the sums mean.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpntk_kernels.ntk.network import LAYER_NORM_EPS, Network


def ntk_sums(
    x: Tensor, labels: Tensor, weights: Tensor, network: Network, classes: int, *, surrogate: float = 0.0
) -> Tensor:
    rounded = network.to(x.device, x.dtype).to(dtype=torch.float64)
    return _sums(lambda row: ntk_features(row, rounded, surrogate), x, labels, weights, classes, network.dim)


def module_ntk_sums(x: Tensor, labels: Tensor, weights: Tensor, module: nn.Module, classes: int) -> Tensor:
    theta = {name: tensor.detach().double().requires_grad_() for name, tensor in module.named_parameters()}
    buffers = {name: tensor.double() for name, tensor in module.named_buffers() if tensor.is_floating_point()}

    def features(row: Tensor) -> Tensor:
        with torch.enable_grad():
            output = torch.func.functional_call(module, (theta, buffers), (row[None],)).sum()
            gradients = torch.autograd.grad(output, list(theta.values()), create_graph=row.requires_grad)
        return _unit(torch.cat([gradient.flatten() for gradient in gradients]))

    return _sums(features, x, labels, weights, classes, sum(tensor.numel() for tensor in theta.values()))


def mean_sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
    return _sums(_clipped, x, labels, weights, classes, x.shape[1])


def moment_sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
    def features(row: Tensor) -> Tensor:
        return torch.cat([_unit(row), _unit(row.square())]) / math.sqrt(2)

    return _sums(features, x, labels, weights, classes, 2 * x.shape[1])


def outer_sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
    i, j = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)

    def features(row: Tensor) -> Tensor:
        u = _clipped(row)
        return u[i] * u[j] * (1.0 + (i != j).double()).sqrt()

    return _sums(features, x, labels, weights, classes, len(i))


def residual_sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: float) -> Tensor:
    head = head.detach().to(x.device, torch.float32).double().requires_grad_()
    total = torch.zeros_like(head)
    for row, label, weight in zip(x.detach().double(), labels, weights.tolist(), strict=True):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(functional.cross_entropy(head @ row, label), head)
        total += weight * gradient / gradient.norm().clamp_min(clip)
    return total


def layer_statistics(maps: Tensor, *, standardise: bool = False, least_variance: float = 1e-6) -> Tensor:
    rows = []
    for tokens in maps.double().flatten(2).mT:
        values = functional.layer_norm(tokens, tokens.shape[1:]) if standardise else tokens
        deviations = (values.var(0, correction=0) + least_variance).sqrt()
        rows.append(_unit(torch.cat([values.mean(0), deviations])))
    return torch.stack(rows)


def layer_positions(maps: Tensor) -> Tensor:
    rows = []
    for tokens in maps.double().flatten(2).mT:
        values = functional.layer_norm(tokens, tokens.shape[1:])
        departures = values - values.mean(0)
        rows.append(departures.T / (departures.square() + 1e-6).sum().sqrt())
    return torch.stack(rows).view(maps.shape)


def stretch(canvas: Tensor, sides: Tensor) -> Tensor:
    size = canvas.shape[1]
    out = canvas.new_zeros(len(canvas), 3, size, size, dtype=torch.float64)
    for index, side in enumerate(sides.tolist()):
        if side:
            image = canvas[index, :side, :side].permute(2, 0, 1).double() / 255
            out[index] = functional.interpolate(image[None], (size, size), mode="bilinear", align_corners=False)[0]
    return out


def modulus(maps: Tensor, filters: Tensor, stride: int = 1) -> Tensor:
    planes = functional.pad(maps.double(), (filters.shape[-1] // 2,) * 4, mode="replicate").flatten(0, 1)[:, None]
    real, imaginary = functional.conv2d(planes, filters.double(), stride=stride).chunk(2, 1)
    return torch.hypot(real, imaginary).unflatten(0, maps.shape[:2]).flatten(1, 2)


def ntk_features(row: Tensor, network: Network, surrogate: float = 0.0) -> Tensor:
    """∇θf(row) / ‖∇θf(row)‖ by one call of autograd, in the dtype of the row and the network."""
    theta = [t.detach().requires_grad_() for layer in zip(network.weights, network.biases, strict=True) for t in layer]
    with torch.enable_grad():
        h = row
        for weight, bias in zip(theta[:-2:2], theta[1:-2:2], strict=True):
            h = _Relu.apply(functional.linear(h, weight, bias), surrogate)
        if network.layer_norm:
            h = functional.layer_norm(h, h.shape, eps=LAYER_NORM_EPS)
        output = functional.linear(h, *theta[-2:])
        *hidden, last_weight, last_bias = torch.autograd.grad(output.sum(), theta, create_graph=row.requires_grad)
    norm = torch.cat([gradient.flatten() for gradient in (*hidden, last_weight, last_bias)]).norm()
    root = math.sqrt(len(output))
    return torch.cat([*(gradient.flatten() for gradient in hidden), root * last_weight[0], root * last_bias[:1]]) / norm


class _Relu(torch.autograd.Function):
    """A ReLU whose second derivative is the slope of sigmoid(surrogate·z)."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, surrogate: float) -> Tensor:
        ctx.save_for_backward(z)
        ctx.surrogate = surrogate
        return z.relu()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (z,) = ctx.saved_tensors
        soft = torch.sigmoid(ctx.surrogate * z)
        return grad * ((z > 0) + (soft - soft.detach())), None


def _unit(vector: Tensor) -> Tensor:
    return vector / vector.norm()


def _clipped(row: Tensor) -> Tensor:
    return row / row.norm().clamp_min(1)


def _sums(
    features: Callable[[Tensor], Tensor], x: Tensor, labels: Tensor, weights: Tensor, classes: int, dim: int
) -> Tensor:
    totals = [x.new_zeros(dim, dtype=torch.float64)] * classes
    for row, label, weight in zip(x.double(), labels.tolist(), weights.tolist(), strict=True):
        totals[label] = totals[label] + weight * features(row)
    return torch.stack(totals)
