"""PEARL: the baselines' generator, against a critic that weights the frequencies where it errs most."""

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.embedding.views.fourier import Fourier
from vpntk_dist.synthesis.objective import Objective, released_targets
from vpntk_dist.synthesis.prompts import Context
from vpntk_dist.synthesis.prompts.convnet import Convnet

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
    def objective(self, context: Context) -> Objective:
        if not isinstance(view := context.feature_map.views.get("fourier"), Fourier):
            raise UserError("--prompt critic needs a pearl or dp-merf release. Leave --prompt out.")
        return Reweighted(released_targets(context.release), view.frequencies, context.settings.loss)


PLUGIN = Critic
