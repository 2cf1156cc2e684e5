"""All layers of a pretrained timm model, trained by one recipe for every method and for real data."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.extractors import resize
from vpntk_dist.engine.weights import Weights
from vpntk_dist.evaluation.cnn import SMOOTHING, WEIGHT_DECAY, epochs
from vpntk_dist.evaluation.image_sets import Spool

EPOCHS = 4
LEAST_STEPS = 50
MOST_STEPS = 600
BATCH = 32
#: Smaller images are enlarged to this side.
LEAST_SIDE = 64
_BODY_RATE = 3e-3
_HEAD_RATE = 1e-2
#: The share of the steps over which the rates rise.
_WARM_UP = 0.2


class Pretrained(nn.Module):
    """uint8 images [n, side, side, 3] to logits, through a timm model with a new head."""

    mean: Tensor
    std: Tensor
    model: Any

    def __init__(self, weights: Weights, classes: int) -> None:
        import timm

        super().__init__()
        try:
            self.model = timm.create_model(f"local-dir:{weights.folder}", pretrained=True, num_classes=classes)
            head = list(self.model.get_classifier().parameters())
        except Exception:  # timm raises many kinds of error for a folder that it cannot read.
            raise UserError(
                f"--classifier finetune needs a timm classifier, and {weights.folder} cannot be loaded as one. "
                "Give one such as timm/resnet18.a1_in1k as --extractor, or use --classifier linear."
            ) from None
        for weight in head:  # A random head would first push the body's features about at random.
            nn.init.zeros_(weight)
        config = self.model.pretrained_cfg
        self.fixed_side = config["input_size"][-1] if config.get("fixed_input_size") else None
        self.register_buffer("mean", torch.tensor(config["mean"]).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        side = self.fixed_side or max(images.shape[1], LEAST_SIDE)
        pixels = resize(images.permute(0, 3, 1, 2) / 255, side)
        return self.model((pixels - self.mean) / self.std)


def train_pretrained(weights: Weights, images: Spool, classes: int, ranks: Ranks) -> nn.Module:
    """A module from uint8 images [n, side, side, 3] to class probabilities."""
    network = Pretrained(weights, classes).train()
    network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = list(network.model.get_classifier().parameters())
    body = [weight for weight in network.parameters() if all(weight is not own for own in head)]
    steps = min(max(math.ceil(EPOCHS * len(images) / BATCH), LEAST_STEPS), MOST_STEPS)
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [_BODY_RATE, _HEAD_RATE], total_steps=steps, pct_start=_WARM_UP, cycle_momentum=False
    )
    with ranks.progress("finetune", steps, "step") as progress:
        for rows in epochs(len(images), steps, BATCH):
            pixels = images[rows]
            pixels = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, pixels.flip(2), pixels)
            logits = network(pixels.to(ranks.device))
            F.cross_entropy(logits, images.labels[rows].to(ranks.device), label_smoothing=SMOOTHING).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.update()
    return nn.Sequential(network, nn.Softmax(1))
