"""VP-NTK as published: the NTK of pooled ResNet-18 features."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import signal_names
from vpntk_dist.engine.prompts import Context, FeaturePrompt, Settings
from vpntk_dist.engine.views import unit
from vpntk_dist.generators.drawing import blend, feature_bank
from vpntk_dist.release.recipe import Preset, ViewSpec

PAPER = Preset(
    lambda setup: [[ViewSpec("ntk", "ntk", 1, "pooled", options={"widths": [800]})]],
    prompt="shift",
    size=256,
    extractor="timm/resnet18.a1_in1k",
    feeds_at_size=True,
)


@dataclass(frozen=True)
class ShiftSettings(Settings):
    #: What the prompt is multiplied by.
    kappa: float = 16.0


class Shift(FeaturePrompt):
    """The paper's prompt: κ·δ_y added to the features of the generator's images."""

    defaults = ShiftSettings(steps=200, batch_size=256, lr=1e-2, loss="mixed", alpha=0.05, surrogate=4.0)
    noise_dim = 3
    means: Tensor
    deviations: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        classes = config["classes"]
        width = config["width"]
        self.delta = nn.Parameter(torch.zeros(classes, width))
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("deviations", torch.zeros(classes, config["bank"], width))

    @classmethod
    def start(cls, context: Context) -> Self:
        recipe = context.release.recipe
        if signal_names(recipe.views) != [POOLED] or len(recipe.rounds) > 1:
            raise UserError(f"--prompt shift cannot be fitted to a {recipe.preset} release. Leave --prompt out.")
        assert isinstance(context.settings, ShiftSettings)
        return cls.from_bank(feature_bank(context), context.settings.kappa)

    @classmethod
    def from_bank(cls, features: Tensor, kappa: float) -> Self:
        classes, bank, width = features.shape
        prompt = cls({"classes": classes, "bank": bank, "width": width, "kappa": kappa})
        prompt.means = features.mean(1)
        prompt.deviations = features - prompt.means[:, None]
        return prompt

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        shifts = (self.means + self.config["kappa"] * self.delta).index_select(0, labels)
        return unit(blend(self.deviations, labels, noise) + shifts)

    def penalty(self) -> Tensor:
        return self.delta.square().sum(1).mean()
