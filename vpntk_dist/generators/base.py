"""What a frozen public generator offers, how its classes are mapped, and the options in its name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError

BATCH = 64
#: A batch of images that is yet to be drawn. Any rank may draw it, and gets the same.
Draw = Callable[[], Tensor]


class Generator(ABC):
    """A frozen source of public images."""

    #: How many classes it can be asked for, or None if it ignores labels.
    classes: int | None = None
    #: Whether its classes are the release's own, as those of captions are.
    has_release_classes = False
    #: What to say if a survey finds no image.
    when_empty = "The generator gave no images. Choose another --generator."

    @abstractmethod
    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        """Draw one RGB image per label, as fp32 `[n, 3, side, side]` in [0, 1]. `rng` is a CPU generator."""

    def survey(self, count: int, rng: torch.Generator) -> Iterator[Tensor]:
        """Batches of images over all classes, none drawn twice: `count` in all, or as many as there are."""
        return (draw() for draw in self.plan_survey(count, rng))

    def plan_survey(self, count: int, rng: torch.Generator) -> Iterator[Draw]:
        """The same batches, not yet drawn, so that ranks can share the work."""
        order = torch.randperm(self.classes or 1, generator=rng)
        for labels in order[torch.arange(count) % len(order)].split(BATCH):
            seed = int(torch.randint(2**62, (), generator=rng))
            yield partial(self.generate, labels, torch.Generator().manual_seed(seed))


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


def map_labels(generator: Generator, classes: int, seed: int) -> Tensor:
    """Give each private class a generator class of its own: at random from the public seed, as the paper does.

    Returns int64 `[classes]` on the CPU: all zeros for an unconditional generator.
    """
    if generator.classes is None:
        return torch.zeros(classes, dtype=torch.int64)
    if generator.has_release_classes:
        return torch.arange(classes)
    if classes > generator.classes:
        raise UserError(
            f"The release has {classes} classes but the generator has only {generator.classes}, and each private class "
            f"needs its own. Choose a --generator with at least {classes} classes, or an unconditional one, "
            "such as a flat folder of images."
        )
    # NumPy keeps RandomState's stream fixed, so a seed names the same mapping under every version.
    order = np.random.RandomState(seed % 2**32).permutation(generator.classes)
    return torch.from_numpy(order[:classes]).long()


def split_options(text: str, defaults: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Split `TARGET?key=value&key=value` into the target, and `defaults` updated. Nothing is unescaped."""
    target, _, query = text.partition("?")
    options = dict(defaults)
    for item in filter(None, query.split("&")):
        key, _, value = item.partition("=")
        if key not in defaults or not value:
            known = ", ".join(f"{name}=VALUE" for name in defaults)
            raise UserError(f"Cannot use the generator option {item!r}. This generator takes {known}, joined by '&'.")
        options[key] = value
    return target, options
