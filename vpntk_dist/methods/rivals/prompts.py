"""The generators that are trained on the rivals' embeddings."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.objective import Objective, released_targets
from vpntk_dist.engine.prompts import Context, Prompt, Settings
from vpntk_dist.engine.resampling import resize
from vpntk_dist.methods.rivals.embeddings import Fourier

_HIDDEN = 200
#: Of the maps before each enlargement.
_CHANNELS = 16
_FINE_CHANNELS = 8
_KERNEL = 5
#: The network draws at no more than this side, and its two enlargements start from a quarter of it.
_MOST_SIDE = 64


class Convnet(Prompt):
    """The rivals' generator: a small class-conditional network, trained from scratch.

    Two linear layers and two enlarging convolutions. Norms are taken within a row, never over the batch.
    """

    defaults = Settings(steps=500, batch_size=100, lr=5e-3, surrogate=16.0, decay=True)
    noise_dim = 5

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        side = math.ceil(min(config["size"], _MOST_SIDE) / 4)
        self.classes = nn.Embedding(config["classes"], _HIDDEN)
        self.code = nn.Linear(self.noise_dim, _HIDDEN, bias=False)
        self.body = nn.Sequential(
            nn.LayerNorm(_HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, _CHANNELS * side**2),
            nn.LayerNorm(_CHANNELS * side**2),
            nn.Unflatten(1, (_CHANNELS, side, side)),
        )
        self.first = nn.Conv2d(_CHANNELS, _FINE_CHANNELS, _KERNEL, padding=_KERNEL // 2)
        self.second = nn.Conv2d(_FINE_CHANNELS, 3, _KERNEL, padding=_KERNEL // 2)

    @classmethod
    def start(cls, context: Context) -> Self:
        if context.generator:
            raise UserError("This prompt is a generator of its own. Leave --generator out.")
        return cls({"classes": len(context.release.classes), "size": context.release.recipe.size})

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        maps = self.body(self.classes(labels) + self.code(noise)).contiguous(memory_format=torch.channels_last)
        maps = self.first(F.interpolate(maps, scale_factor=2, mode="bilinear")).relu()
        images = self.second(F.interpolate(maps, scale_factor=2, mode="bilinear")).sigmoid()
        return resize(images, self.config["size"])


#: The length of the critic's step.
_STEP = 0.01
#: The most that a log-weight may be. With more pixels than frequencies, a free critic puts all its weight on one.
_REACH = 1.0


class Reweighted(Objective):
    """The critic is another diagonal Gaussian over the released frequencies, applied by importance weights."""

    tilt: Tensor
    directions: Tensor

    def __init__(self, targets: Tensors, frequencies: Tensor, loss: str) -> None:
        super().__init__(targets, {"fourier": 1}, loss)
        self.register_buffer("directions", (1 - frequencies.square()) / 2**0.5, persistent=False)
        self.register_buffer("tilt", torch.zeros(frequencies.shape[1]))

    def forward(self, embedding: Tensor) -> Tensor:
        weights = self._weights() * len(self.directions)
        self.scale = weights.sqrt().repeat(len(self.target) // len(weights))
        return super().forward(embedding)

    def update(self, embedding: Tensor) -> None:
        weights = self._weights()
        errors = (embedding.mean(0) - self.target).square().view(-1, len(weights)).sum(0)
        ascent = (weights * (errors - weights @ errors)) @ self.directions
        self.tilt += _STEP * ascent / ascent.norm().clamp_min(1e-30)
        self.tilt /= ((self.directions @ self.tilt).abs().max() / _REACH).clamp_min(1)

    def _weights(self) -> Tensor:
        return (self.directions @ self.tilt).softmax(0)


class Critic(Convnet):
    """PEARL: the rivals' generator, against a critic that weights the frequencies where it errs most."""

    def objective(self, context: Context) -> Objective:
        if not isinstance(view := context.feature_map.views.get("fourier"), Fourier):
            raise UserError("--prompt critic needs a pearl or dp-merf release. Leave --prompt out.")
        return Reweighted(released_targets(context.release), view.frequencies, context.settings.loss)
