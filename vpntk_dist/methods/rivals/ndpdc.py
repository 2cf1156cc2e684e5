"""NDPDC (Zheng and Li, "Differentially Private Dataset Condensation").

A few images of each class are moved until they look like the class to random networks. Each step draws a network and an
augmentation, and releases the class sums of a Poisson sample's clipped features.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.methods.rivals.generator import half_side, signed
from vpntk_dist.methods.rivals.mechanism import Mechanism, Rival, clipped

PER_CLASS, WIDTH, LEARNING_RATE = 50, 32, 0.05
#: Real images pass through the network this many at a time, padded, so that no one's rounding depends on the others.
CHUNK = 64


def train(mechanism: Mechanism) -> Callable[[Tensor], Tensor]:
    classes, shape, steps = mechanism.rows.classes, mechanism.rows.values.shape[1:], mechanism.spend.steps
    images = (0.1 * torch.randn(classes, PER_CLASS, *shape, device=mechanism.device)).requires_grad_()
    optimizer = torch.optim.Adam([images], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    expected = mechanism.counts[:, None] * mechanism.spend.rate
    with Ranks.alone().progress("ndpdc", steps, "step") as bar:
        for _ in range(steps):
            features = _random_features(shape, mechanism.device)
            made = F.normalize(features(images.flatten(0, 1))).unflatten(0, (classes, PER_CLASS)).mean(1)
            real, labels = mechanism.sample()
            sums = torch.zeros_like(made, dtype=torch.float64)
            for start in range(0, len(real), CHUNK):
                chunk = signed(real[start : start + CHUNK])
                rows = features(F.pad(chunk, (0,) * 7 + (CHUNK - len(chunk),)))[: len(chunk)]
                sums.index_add_(0, labels[start : start + CHUNK], clipped(rows))
            (made - mechanism.release(sums) / expected).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            images.data.clamp_(-1, 1)
            bar.update()
    return lambda labels: images[labels, F.one_hot(labels, classes).cumsum(0).gather(1, labels[:, None])[:, 0] - 1]


def _random_features(shape: torch.Size, device: torch.device) -> Callable[[Tensor], Tensor]:
    """One small warp for all images, then strided convolutions with instance norms down to about 4 px."""
    layers: list[nn.Module] = []
    for depth in range(max(1, round(math.log2(shape[-1] / 4)))):
        convolution = nn.Conv2d(WIDTH if depth else shape[0], WIDTH, 3, stride=2, padding=1)
        layers += [convolution, nn.GroupNorm(WIDTH, WIDTH), nn.ReLU(inplace=True)]
    network = nn.Sequential(*layers, nn.Flatten()).requires_grad_(False).to(device)
    warp = (torch.eye(2, 3) + 0.1 * (torch.rand(2, 3) - 0.5) * 2).to(device)
    grid = F.affine_grid(warp[None], [1, *shape], align_corners=False)

    def features(images: Tensor) -> Tensor:
        warped = F.grid_sample(images.flatten(0, 1)[None], grid, padding_mode="border", align_corners=False)
        return network(warped.view_as(images))

    return features


RIVAL = Rival(train, steps=200, rate=0.02, side=half_side, per_class=PER_CLASS)
