"""A small network trained from scratch, by one recipe for every method and for real data."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.evaluation.spool import Images, batches

STEPS, BATCH = 600, 128
#: Larger images are reduced to this side, and smaller ones enlarged to the second.
LARGEST_SIDE, LEAST_SIDE = 64, 8


def cnn_scores(train: Images, labels: Tensor, test: Images, classes: int, seed: int, ranks: Ranks) -> Tensor:
    """Train on uint8 images [n, side, side, 3], and return the class probabilities of `test` after the last step."""
    with torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        torch.manual_seed(seeds.derive("cnn", seed))
        network = _network(classes).to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
        with ranks.progress("cnn", STEPS, "step") as bar:
            for rows in torch.randint(len(train), (STEPS, BATCH)):
                logits = network(inputs(train[rows], ranks.device))
                F.cross_entropy(logits, labels[rows].to(ranks.device), label_smoothing=0.1).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                bar.update()
    network.eval()
    with torch.no_grad():
        return torch.cat([network(inputs(images, ranks.device)).softmax(1).cpu() for images in batches(test, BATCH)])


def _network(classes: int) -> nn.Module:
    def block(width: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.Conv2d(width, outputs, kernel, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    body = [*block(3, 32, 4), *block(32, 64, 3), *block(64, 128, 3)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Dropout(0.3), nn.Linear(128 * 16, classes))


def inputs(images: Tensor, device: torch.device) -> Tensor:
    return images.to(device).permute(0, 3, 1, 2) / 127.5 - 1
