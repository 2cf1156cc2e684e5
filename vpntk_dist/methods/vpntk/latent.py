"""Prompts on a differentiable generator's latent and class embedding, so that the output is its image."""

import secrets
from typing import Self

import torch
from torch import Tensor, nn

from vpntk_dist.common import local_names
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, digest
from vpntk_dist.engine.extractors import resize
from vpntk_dist.engine.prompts import Context, Prompt, Settings
from vpntk_dist.generators import DifferentiableGenerator, load_generator, map_labels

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

    @classmethod
    def start(cls, context: Context) -> Self:
        name = context.generator or ""
        size = context.release.recipe.size
        classes = len(context.release.classes)
        generator = context.ranks.each(lambda: _differentiable(name, context.ranks.device, size))
        embedding = generator.embed(context.ranks.each(lambda: map_labels(generator, classes, context.settings.seed)))
        key = context.ranks.main(lambda: _key(name))
        shapes = {"latent_dim": generator.latent_dim, "embedding_dim": generator.embedding_dim}
        prompt = cls({"classes": classes, "size": size, "generator_key": key, **shapes})
        prompt.embedding = embedding.detach().float().cpu()
        prompt._frozen = [generator]
        return prompt

    def attach(self, generator: str | None, device: torch.device) -> None:
        name = generator or local_names.recall(f"generator {self.config['generator_key']}")
        if name is None:
            raise UserError("This model prompts a generator that it does not hold. Name it with --generator.")
        self._frozen = [_differentiable(name, device, self.config["size"])]
        if (self._frozen[0].latent_dim, self._frozen[0].embedding_dim) != (self.noise_dim, self.embedding.shape[1]):
            raise UserError(f"The model was not fitted on {name}. Name the --generator that fit was given.")

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        latent = noise * self.latent_log_scale.exp()[labels] + self.latent_shift[labels]
        embedding = self.embedding + self.embedding_shift * self.embedding.square().mean().sqrt().clamp_min(_LEAST_SIZE)
        return resize(self._frozen[0].render(latent.float(), embedding[labels].float()), self.config["size"])

    def penalty(self) -> Tensor:
        return torch.cat([self.latent_shift, self.latent_log_scale, self.embedding_shift], 1).square().mean()

    def micro_batch(self, device: torch.device) -> int:
        return _GPU_BATCH if device.type == "cuda" else _CPU_BATCH


def _differentiable(name: str, device: torch.device, size: int) -> DifferentiableGenerator:
    generator = load_generator(name, device, size) if name else None
    if not isinstance(generator, DifferentiableGenerator):
        raise UserError(
            "--prompt latent needs a differentiable --generator, such as icgan:PATH. Or leave --prompt out."
        )
    return generator


def _key(name: str) -> str:
    """A random name for `name` on this machine. A hash would let a reader test guesses of the path."""
    key = local_names.recall(f"key {digest(name)}") or secrets.token_hex(16)
    local_names.remember(f"key {digest(name)}", key)
    local_names.remember(f"generator {key}", name)
    return key
