"""DP-SGD (Abadi et al., 2016) through Opacus: a linear classifier, and no synthetic set.

Opacus computes and clips the per-sample gradients. Its sampler and its noise take a seedable generator, so ours replace
them.
"""

import warnings
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.methods.rivals.mechanism import Mechanism, Rival

CLIP = 0.25
MOMENTUM = 0.9
#: The value of the column that stands for the bias.
CONSTANT = 0.1
#: The weights are averaged from this part of the steps on.
AVERAGED_FROM = 0.7
#: The step size is the largest at which all noise moves a logit by `LOGIT_NOISE`, and at most `RATE` on the mean.
LOGIT_NOISE = 2.5
RATE = 80
#: Covers the rounding of Opacus's fp32 norms and sums.
SHRINK = 1 - 1e-4
#: The most values of per-sample gradients that are held at once.
VALUES = 2**21


class Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(width))
        self.linear = nn.Linear(width + 1, classes, bias=False)
        nn.init.zeros_(self.linear.weight)

    def rows(self, features: Tensor) -> Tensor:
        return F.pad(F.normalize(features.nan_to_num(0, 0, 0) - self.centre), (0, 1), value=CONSTANT)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.rows(features), self.linear.weight)


def train(mechanism: Mechanism) -> Head:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    class SecretOptimizer(DPOptimizer):
        def add_noise(self) -> None:
            (weight,) = self.params
            weight.grad = mechanism.release(weight.summed_grad, CLIP)

    head = Head(mechanism.rows.values.shape[1], mechanism.rows.classes).to(mechanism.device)
    head.centre.copy_(mechanism.mean())
    steps = mechanism.spend.steps
    batch = float(mechanism.counts.sum()) * mechanism.spend.rate
    pace = min(LOGIT_NOISE / (mechanism.noise_std * CLIP * steps**0.5), RATE / (batch * CLIP)) * (1 - MOMENTUM)
    model = GradSampleModule(head.linear, loss_reduction="sum")
    optimizer = SecretOptimizer(
        torch.optim.SGD(head.parameters(), pace, MOMENTUM),
        noise_multiplier=mechanism.noise_std,
        max_grad_norm=CLIP * SHRINK,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    held = max(1, VALUES // head.linear.weight.numel())
    averaged = torch.optim.swa_utils.AveragedModel(head)
    with Ranks.alone().progress("dp-sgd", steps, "step") as bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's hooks set it off on any first layer.
        for step in range(steps):
            features, labels = mechanism.sample()
            for start in range(0, max(1, len(labels)), held):
                logits = model(head.rows(features[start : start + held]))
                F.cross_entropy(logits, labels[start : start + held], reduction="sum").backward()
                optimizer.signal_skip_step(start + held < len(labels))
                optimizer.step()
                optimizer.zero_grad()
            if step >= int(AVERAGED_FROM * steps):
                averaged.update_parameters(head)
            bar.update()
    return cast(Head, averaged.module)


RIVAL = Rival(train, steps=400, rate=0.025, side=None, most_classes=1000, extra="opacus")
