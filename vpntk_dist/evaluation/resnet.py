"""A small residual network trained from scratch with flips and crops, by one recipe for all methods and real data."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.evaluation.cnn import BATCH, SMOOTHING, Centred, block
from vpntk_dist.evaluation.image_sets import Spool

STEPS = 520
#: Muon trains the filters, and Adam the rest.
_FILTER_RATE = 0.15
_MOMENTUM = 0.7
_ADAM_RATE = 5e-3
_ADAM_BETAS = (0.8, 0.95)
#: The polynomial that Muon applies to the singular values, and how often.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315
_ITERATIONS = 3
#: The side to which the last maps are pooled.
_GRID = 2
#: The channels after each halving of the side.
_WIDTHS = (32, 64, 96)
#: An image is shifted by up to a pixel for each so many of its side.
_SHIFT_EVERY = 32


def training(network: nn.Module, images: Spool, device: torch.device) -> Iterator[None]:
    """Train in place, and yield after each step. No image comes twice before all have come once."""
    filters = [weight for weight in network.parameters() if weight.ndim == 4]
    rest = [weight for weight in network.parameters() if weight.ndim < 4]
    momenta = [torch.zeros_like(weight) for weight in filters]
    optimizer = torch.optim.Adam(rest, betas=_ADAM_BETAS, fused=True)
    order = torch.cat([torch.randperm(len(images)) for _ in range(math.ceil(STEPS * BATCH / len(images)))])
    for step, rows in enumerate(order.split(BATCH)[:STEPS]):
        logits = network(_varied(images[rows]).to(device))
        F.cross_entropy(logits, images.labels[rows].to(device), label_smoothing=SMOOTHING).backward()
        left = 1 - step / STEPS
        for weight, momentum in zip(filters, momenta, strict=True):
            _muon_step(weight, momentum, _FILTER_RATE * left)
        optimizer.param_groups[0]["lr"] = _ADAM_RATE * left
        optimizer.step()
        network.zero_grad()
        yield


def scoring(network: nn.Module) -> nn.Module:
    """A module from uint8 images [n, side, side, 3] to class probabilities."""
    return _BothWays(network)


class _BothWays(nn.Module):
    """The mean of the probabilities of an image and of its mirror image."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return (self.network(images).softmax(1) + self.network(images.flip(2)).softmax(1)) / 2


@torch.no_grad()
def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Move filters of norm 1 along the momentum, with its singular values brought near 1 (Jordan et al.'s Muon).

    `torch.optim.Muon` takes only matrices, and works in bf16, which most CPUs emulate.
    """
    assert weight.grad is not None
    momentum.mul_(_MOMENTUM).add_(weight.grad)
    update = weight.grad.add(momentum, alpha=_MOMENTUM).flatten(1)
    update = update / update.norm().clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = update @ update.T
        powers = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        update = torch.addmm(update, powers, update, beta=_LINEAR)
    weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.view(weight.shape), alpha=rate)


def _varied(images: Tensor) -> Tensor:
    """Half are mirrored, and each is shifted by a little, with its edge repeated."""
    count, side = images.shape[:2]
    reach = max(1, side // _SHIFT_EVERY)
    rows, columns = (torch.arange(side) + torch.randint(-reach, reach + 1, (2, count, 1))).clamp(0, side - 1)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(block(width, width), block(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def new_network(classes: int) -> nn.Module:
    first, second, last = _WIDTHS
    body = [
        block(3, first, kernel=4, stride=2),
        block(first, second, stride=2),
        _Residual(second),
        block(second, last, stride=2),
        _Residual(last),
    ]
    head = [nn.AdaptiveAvgPool2d(_GRID), nn.Flatten(), nn.Linear(last * _GRID**2, classes)]
    return nn.Sequential(Centred(), *body, *head)
