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
from vpntk_dist.methods.rivals.generator import half_side, padded, signed
from vpntk_dist.methods.rivals.mechanism import Mechanism, Rival, clipped

PER_CLASS = 50
LEARNING_RATE = 0.05
#: The deviation of the noise that the images start as.
START = 0.1
#: The random networks' channels.
WIDTH = 32
#: About the side of their last maps.
LAST_SIDE = 4
#: The most by which an entry of a warp's matrix differs from the identity's.
WARP = 0.1
#: Real images pass through the network this many at a time.
CHUNK = 64


def train(mechanism: Mechanism) -> Callable[[Tensor], Tensor]:
    classes = mechanism.rows.classes
    shape = mechanism.rows.values.shape[1:]
    steps = mechanism.spend.steps
    images = (START * torch.randn(classes, PER_CLASS, *shape, device=mechanism.device)).requires_grad_()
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
                rows = features(padded(chunk, CHUNK))[: len(chunk)]
                sums.index_add_(0, labels[start : start + CHUNK], clipped(rows))
            (made - mechanism.release(sums) / expected).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            images.data.clamp_(-1, 1)
            bar.update()

    def draw(labels: Tensor) -> Tensor:
        """The k-th mention of a class gives its k-th image."""
        mentions = F.one_hot(labels, classes).cumsum(0).gather(1, labels[:, None])[:, 0]
        return images[labels, mentions - 1]

    return draw


def _random_features(shape: torch.Size, device: torch.device) -> Callable[[Tensor], Tensor]:
    """One small warp for all images, then strided convolutions with instance norms."""
    layers: list[nn.Module] = []
    for depth in range(max(1, round(math.log2(shape[-1] / LAST_SIDE)))):
        convolution = nn.Conv2d(WIDTH if depth else shape[0], WIDTH, 3, stride=2, padding=1)
        layers += [convolution, nn.GroupNorm(WIDTH, WIDTH), nn.ReLU(inplace=True)]
    network = nn.Sequential(*layers, nn.Flatten()).requires_grad_(False).to(device)
    warp = (torch.eye(2, 3) + WARP * (torch.rand(2, 3) - 0.5) * 2).to(device)
    grid = F.affine_grid(warp[None], [1, *shape], align_corners=False)

    def features(images: Tensor) -> Tensor:
        warped = F.grid_sample(images.flatten(0, 1)[None], grid, padding_mode="border", align_corners=False)
        return network(warped.view_as(images))

    return features


RIVAL = Rival(train, steps=200, rate=0.02, side=half_side, per_class=PER_CLASS)
