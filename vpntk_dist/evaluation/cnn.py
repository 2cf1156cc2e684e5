"""A small network trained from scratch, by one recipe for every method and for real data."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.evaluation.image_sets import Spool

STEPS = 600
BATCH = 128
SMOOTHING = 0.1
WEIGHT_DECAY = 0.05
_RATE = 3e-3
_DROPOUT = 0.3
#: The side to which the last maps are pooled.
_GRID = 4
#: The channels after each halving of the side.
_WIDTHS = (32, 64, 128)


def train_cnn(images: Spool, classes: int, ranks: Ranks) -> nn.Module:
    """A module from uint8 images [n, side, side, 3] to class probabilities."""
    network = _network(classes).to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=STEPS)
    with ranks.progress("cnn", STEPS, "step") as progress:
        for rows in torch.randint(len(images), (STEPS, BATCH)):
            logits = network(images[rows].to(ranks.device))
            F.cross_entropy(logits, images.labels[rows].to(ranks.device), label_smoothing=SMOOTHING).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.update()
    return nn.Sequential(network, nn.Softmax(1))


def epochs(count: int, steps: int, batch: int) -> Tensor:
    """The rows of each step. No image comes twice before all have come once."""
    order = torch.cat([torch.randperm(count) for _ in range(math.ceil(steps * batch / count))])
    return order[: steps * batch].view(steps, batch)


def block(width: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(width, outputs, kernel, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Centred(nn.Module):
    """uint8 [n, side, side, 3] to [n, 3, side, side] in [−1, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2) / 127.5 - 1


def _network(classes: int) -> nn.Module:
    first, second, last = _WIDTHS
    body = [block(3, first, kernel=4, stride=2), block(first, second, stride=2), block(second, last, stride=2)]
    head = [nn.AdaptiveAvgPool2d(_GRID), nn.Flatten(), nn.Dropout(_DROPOUT), nn.Linear(last * _GRID**2, classes)]
    return nn.Sequential(Centred(), *body, *head)
