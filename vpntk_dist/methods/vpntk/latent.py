"""For stored models: prompts on a differentiable generator's latent and class embedding."""

import torch
from torch import Tensor, nn

from vpntk_dist.common import local_names
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.prompts import Prompt, Settings
from vpntk_dist.engine.resampling import resize
from vpntk_dist.generators import DifferentiableGenerator, load_generator

#: The embedding's shift is relative to the embedding's own size, or to this if that is less.
_LEAST_SIZE = 1e-3
_GPU_BATCH = 64
_CPU_BATCH = 16


class Latent(Prompt):
    """The generator is not part of the model. Its name may hold a path or code, so the model keeps only a key."""

    defaults = Settings(steps=300, batch_size=64, lr=2e-2, alpha=1e-3, parts=2, surrogate=4.0, decay=True)
    embedding: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.noise_dim = config["latent_dim"]
        self.latent_shift = nn.Parameter(torch.zeros(config["classes"], self.noise_dim))
        self.latent_log_scale = nn.Parameter(torch.zeros(config["classes"], self.noise_dim))
        self.embedding_shift = nn.Parameter(torch.zeros(config["classes"], config["embedding_dim"]))
        self.register_buffer("embedding", torch.zeros_like(self.embedding_shift.data))
        self._frozen: list[DifferentiableGenerator] = []  # In a list, so that its weights are not taken for ours.

    def attach(self, generator: str | None, device: torch.device) -> None:
        name = generator or local_names.recall(f"generator {self.config['generator_key']}")
        if name is None:
            raise UserError("This model prompts a generator that it does not hold. Name it with --generator.")
        found = load_generator(name, device, self.config["size"])
        widths = self.noise_dim, self.embedding.shape[1]
        if not isinstance(found, DifferentiableGenerator) or (found.latent_dim, found.embedding_dim) != widths:
            raise UserError(f"The model was not fitted on {name}. Name the --generator that fit was given.")
        self._frozen = [found]

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        latent = noise * self.latent_log_scale.exp()[labels] + self.latent_shift[labels]
        embedding = self.embedding + self.embedding_shift * self.embedding.square().mean().sqrt().clamp_min(_LEAST_SIZE)
        return resize(self._frozen[0].render(latent.float(), embedding[labels].float()), self.config["size"])

    def penalty(self) -> Tensor:
        return torch.cat([self.latent_shift, self.latent_log_scale, self.embedding_shift], 1).square().mean()

    def micro_batch(self, device: torch.device) -> int:
        return _GPU_BATCH if device.type == "cuda" else _CPU_BATCH
