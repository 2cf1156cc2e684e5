"""A small residual network trained from scratch with flips and crops, by one recipe for all methods and real data."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.evaluation.cnn import inputs
from vpntk_dist.evaluation.spool import Images, batches

STEPS, BATCH = 520, 128
_RATE, _FILTER_RATE, _MOMENTUM = 5e-3, 0.15, 0.7


def resnet_scores(train: Images, labels: Tensor, test: Images, classes: int, seed: int, ranks: Ranks) -> Tensor:
    """Train on uint8 images [n, side, side, 3], and return the class probabilities of `test` after the last step."""
    with torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        torch.manual_seed(seeds.derive("resnet", seed))
        network = _network(classes).to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        filters = [weight for weight in network.parameters() if weight.ndim == 4]
        rest = [weight for weight in network.parameters() if weight.ndim < 4]
        momenta = [torch.zeros_like(weight) for weight in filters]
        optimizer = torch.optim.Adam(rest, betas=(0.8, 0.95), fused=True)
        with ranks.progress("resnet", STEPS, "step") as bar:
            for step, rows in enumerate(_epochs(len(train))):
                logits = network(inputs(_varied(train[rows]), ranks.device))
                F.cross_entropy(logits, labels[rows].to(ranks.device), label_smoothing=0.1).backward()
                left = 1 - step / STEPS
                for weight, momentum in zip(filters, momenta, strict=True):
                    _muon_step(weight, momentum, _FILTER_RATE * left)
                optimizer.param_groups[0]["lr"] = _RATE * left
                optimizer.step()
                network.zero_grad()
                bar.update()
    network.eval()

    def both_ways(images: Tensor) -> Tensor:
        plain, mirrored = (network(inputs(way, ranks.device)).softmax(1) for way in (images, images.flip(2)))
        return (plain + mirrored).cpu() / 2

    with torch.no_grad():
        return torch.cat([both_ways(images) for images in batches(test, BATCH)])


@torch.no_grad()
def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Move filters of norm 1 along the momentum, with its singular values brought near 1 (Jordan et al.'s Muon).

    `torch.optim.Muon` takes only matrices, and works in bf16, which most CPUs emulate.
    """
    assert weight.grad is not None
    update = weight.grad.add(momentum.mul_(_MOMENTUM).add_(weight.grad), alpha=_MOMENTUM).flatten(1)
    update = update / update.norm().clamp_min(1e-12)
    for _ in range(3):
        gram = update @ update.T
        update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445)
    weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.view(weight.shape), alpha=rate)


def _epochs(count: int) -> Tensor:
    """The rows of each step. No image comes twice before all have come once."""
    order = torch.cat([torch.randperm(count) for _ in range(-(-STEPS * BATCH // count))])
    return order[: STEPS * BATCH].view(STEPS, BATCH)


def _varied(images: Tensor) -> Tensor:
    """Half are mirrored, and each is shifted by up to a 32nd of its side, with its edge repeated."""
    count, side = images.shape[:2]
    reach = max(1, side // 32)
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
    body = [_block(3, 32, 4, 2), _block(32, 64, 3, 2), _Residual(64), _block(64, 96, 3, 2), _Residual(96)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(96 * 4, classes))
