"""A small network trained from scratch, by one recipe for every method and for real data."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.evaluation.image_sets import Spool

STEPS = 600
BATCH = 128
SMOOTHING = 0.1
_WEIGHT_DECAY = 0.05
_RATE = 3e-3
_DROPOUT = 0.3
#: The side to which the last maps are pooled.
_GRID = 4
#: The channels after each halving of the side.
_WIDTHS = (32, 64, 128)


def training(network: nn.Module, images: Spool, device: torch.device) -> Iterator[None]:
    """Train in place, and yield after each step."""
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=STEPS)
    for rows in torch.randint(len(images), (STEPS, BATCH)):
        logits = network(images[rows].to(device))
        F.cross_entropy(logits, images.labels[rows].to(device), label_smoothing=SMOOTHING).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield


def scoring(network: nn.Module) -> nn.Module:
    """A module from uint8 images [n, side, side, 3] to class probabilities."""
    return nn.Sequential(network, nn.Softmax(1))


def block(width: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(width, outputs, kernel, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Centred(nn.Module):
    """uint8 [n, side, side, 3] to [n, 3, side, side] in [−1, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2) / 127.5 - 1


def new_network(classes: int) -> nn.Module:
    first, second, last = _WIDTHS
    body = [block(3, first, kernel=4, stride=2), block(first, second, stride=2), block(second, last, stride=2)]
    head = [nn.AdaptiveAvgPool2d(_GRID), nn.Flatten(), nn.Dropout(_DROPOUT), nn.Linear(last * _GRID**2, classes)]
    return nn.Sequential(Centred(), *body, *head)
