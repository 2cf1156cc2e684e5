"""What a frozen public generator offers to prompt training."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

BATCH = 64


class Generator(ABC):
    """A frozen source of public images."""

    #: How many classes it can be asked for, or None if it ignores labels.
    classes: int | None = None

    @abstractmethod
    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        """Draw one RGB image per label, as fp32 `[n, 3, side, side]` in [0, 1]. `rng` is a CPU generator."""

    def survey(self, count: int, rng: torch.Generator) -> Iterator[Tensor]:
        """Batches of images over all classes, none drawn twice: `count` in all, or as many as there are."""
        order = torch.randperm(self.classes or 1, generator=rng)
        for labels in order[torch.arange(count) % len(order)].split(BATCH):
            yield self.generate(labels, rng)


class DifferentiableGenerator(Generator):
    """A generator whose latent and class embedding can be prompted, because gradients reach them."""

    latent_dim: int
    embedding_dim: int

    @abstractmethod
    def embed(self, labels: Tensor) -> Tensor:
        """The class embeddings, `[n, embedding_dim]`, on the generator's device."""

    @abstractmethod
    def render(self, latent: Tensor, embedding: Tensor) -> Tensor:
        """Images `[n, 3, side, side]` in [0, 1] from standard normal latents, differentiable in both inputs."""

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        embedding = self.embed(labels)
        latent = torch.randn(len(labels), self.latent_dim, generator=rng).to(embedding.device)
        with torch.no_grad():
            return self.render(latent, embedding)
