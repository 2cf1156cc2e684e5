"""IC-GAN as a generator whose latent and embedding can be prompted."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from ..base import DifferentiableGenerator
from ..options import split_options
from .checkpoint import load_network
from .instances import Instances, neutral_instances, read_instances
from .network import BigGAN

_logger = logging.getLogger("vpntk")
#: Images rendered at once by `generate`. At 256 px, one activation map takes 50 MB per image.
_BATCH = 16


class ICGANGenerator(DifferentiableGenerator):
    """Offers the checkpoint's classes that have an instance, in ascending order.

    An embedding is the class's own followed by an instance's. `embed` takes the first instance of each class, so that
    a prompt has one starting point, and `generate` draws among them all.
    """

    def __init__(self, network: BigGAN, instances: Instances, device: torch.device) -> None:
        labels, order = instances.labels.sort(stable=True)
        self._embeddings = network.embed(labels, instances.features[order]).to(device)
        self._counts = labels.unique_consecutive(return_counts=True)[1]
        self._starts = self._counts.cumsum(0) - self._counts
        self._network = network.to(device)
        self.classes = len(self._counts)
        self.latent_dim, self.embedding_dim = network.latent_dim, network.embedding_dim

    def embed(self, labels: Tensor) -> Tensor:
        return self._embeddings[self._starts[labels.cpu()]]

    def render(self, latent: Tensor, embedding: Tensor) -> Tensor:
        return (self._network(latent, embedding) + 1) / 2

    @torch.no_grad()
    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        labels = labels.cpu()
        latent = torch.randn(len(labels), self.latent_dim, generator=rng).to(self._embeddings.device)
        rows = self._starts[labels] + torch.randint(2**62, (len(labels),), generator=rng) % self._counts[labels]
        batches = zip(latent.split(_BATCH), self._embeddings[rows].split(_BATCH), strict=True)
        return torch.cat([self.render(*batch) for batch in batches])


def load_icgan(text: str, device: torch.device) -> ICGANGenerator:
    """Load `PATH[?instances=FILE]`."""
    path, options = split_options(text, {"instances": ""})
    network = load_network(Path(path).expanduser())
    classes, dim = network.shared.num_embeddings, network.shared_feat.in_features
    if options["instances"]:
        instances = read_instances(Path(options["instances"]).expanduser(), classes, dim)
    else:
        instances = neutral_instances(classes, dim)
        _logger.warning(
            "IC-GAN has no instance features, so it uses one neutral vector that it never saw in training. "
            "To condition it as it was trained, add '?instances=FILE' to the generator's name."
        )
    _logger.warning(
        "IC-GAN is licensed under CC BY-NC 4.0: for non-commercial use only, with attribution. "
        "See https://github.com/facebookresearch/ic_gan."
    )
    return ICGANGenerator(network, instances, device)
