"""The baselines' generator: a small class-conditional network, trained from scratch."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.embedding.extractors import resize
from vpntk_dist.synthesis.prompts import Context, Prompt
from vpntk_dist.synthesis.settings import Settings

_HIDDEN, _CHANNELS = 200, 16


class Convnet(Prompt):
    """Two linear layers and two enlarging convolutions. Norms are taken within a row, never over the batch."""

    defaults = Settings(steps=500, batch_size=100, lr=5e-3, surrogate=16.0, decay=True)
    noise_dim = 5

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        side = -(-min(config["size"], 64) // 4)
        self.classes = nn.Embedding(config["classes"], _HIDDEN)
        self.code = nn.Linear(self.noise_dim, _HIDDEN, bias=False)
        self.body = nn.Sequential(
            nn.LayerNorm(_HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, _CHANNELS * side**2),
            nn.LayerNorm(_CHANNELS * side**2),
            nn.Unflatten(1, (_CHANNELS, side, side)),
        )
        self.first, self.second = nn.Conv2d(_CHANNELS, 8, 5, padding=2), nn.Conv2d(8, 3, 5, padding=2)

    @classmethod
    def start(cls, context: Context) -> Self:
        if context.generator:
            raise UserError("This prompt is a generator of its own. Leave --generator out, or add --prompt latent.")
        return cls({"classes": len(context.release.classes), "size": context.release.recipe.size})

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        maps = self.body(self.classes(labels) + self.code(noise)).contiguous(memory_format=torch.channels_last)
        maps = self.first(F.interpolate(maps, scale_factor=2, mode="bilinear")).relu()
        images = self.second(F.interpolate(maps, scale_factor=2, mode="bilinear")).sigmoid()
        return resize(images, self.config["size"])


PLUGIN = Convnet
