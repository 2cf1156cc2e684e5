"""A small residual network trained from scratch with flips and crops, by one recipe for all methods and real data."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.evaluation.cnn import inputs
from vpntk_dist.evaluation.spool import Images, batches

STEPS, BATCH = 1500, 64


def resnet_scores(train: Images, labels: Tensor, test: Images, classes: int, seed: int, ranks: Ranks) -> Tensor:
    """Train on uint8 images [n, side, side, 3], and return the class probabilities of `test` after the last step."""
    with torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        torch.manual_seed(seeds.derive("resnet", seed))
        network = _network(classes).to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 3e-3, total_steps=STEPS, pct_start=0.15, anneal_strategy="linear"
        )
        with ranks.progress("resnet", STEPS, "step") as bar:
            for rows in _epochs(len(train)):
                logits = network(inputs(_varied(train[rows]), ranks.device))
                F.cross_entropy(logits, labels[rows].to(ranks.device), label_smoothing=0.1).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                bar.update()
    network.eval()

    def both_ways(images: Tensor) -> Tensor:
        return sum(network(inputs(way, ranks.device)).softmax(1) for way in (images, images.flip(2))).cpu() / 2

    with torch.no_grad():
        return torch.cat([both_ways(images) for images in batches(test, BATCH)])


def _epochs(count: int) -> Tensor:
    """The rows of each step. No image comes twice before all have come once."""
    order = torch.cat([torch.randperm(count) for _ in range(-(-STEPS * BATCH // count))])
    return order[: STEPS * BATCH].view(STEPS, BATCH)


def _varied(images: Tensor) -> Tensor:
    """Half are mirrored, and each is shifted by up to a sixteenth of its side, with its edge repeated."""
    count, side = images.shape[:2]
    reach = max(1, side // 16)
    rows, columns = (torch.arange(side) + torch.randint(-reach, reach + 1, (2, count, 1))).clamp(0, side - 1)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]


def _block(width: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(width, outputs, kernel, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_block(width, width), _block(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _network(classes: int) -> nn.Module:
    body = [_block(3, 32, 4, 2), _block(32, 64, 3, 2), _Residual(64), _block(64, 128, 3, 2), _Residual(128)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))
