"""IC-GAN (Casanova et al., 2021), the paper's generator, from a class-conditional BigGAN checkpoint.

It is conditioned on a class and on an instance: the features of one public image.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from vpntk_dist.common.errors import UserError
from vpntk_dist.engine.compute import has_bf16

from ..base import DifferentiableGenerator, split_options
from .checkpoint import load_network
from .network import BigGAN

_logger = logging.getLogger("vpntk")
#: Images rendered at once by `generate`. At 256 px, one activation map takes 50 MB per image.
_BATCH = 16


@dataclass(frozen=True)
class Instances:
    """Pairs of a unit-norm feature vector and the checkpoint's class that goes with it."""

    features: Tensor
    labels: Tensor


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
        self.latent_dim = network.latent_dim
        self.embedding_dim = network.embedding_dim

    def embed(self, labels: Tensor) -> Tensor:
        return self._embeddings[self._starts[labels.cpu()]]

    def render(self, latent: Tensor, embedding: Tensor) -> Tensor:
        return (self._network(latent, embedding).float() + 1) / 2

    @torch.no_grad()
    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        labels = labels.cpu()
        latent = torch.randn(len(labels), self.latent_dim, generator=rng).to(self._embeddings.device)
        rows = self._starts[labels] + torch.randint(2**62, (len(labels),), generator=rng) % self._counts[labels]
        batches = zip(latent.split(_BATCH), self._embeddings[rows].split(_BATCH), strict=True)
        device = self._embeddings.device
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda" and has_bf16(device)):
            return torch.cat([self.render(*batch) for batch in batches])


def load_icgan(text: str, device: torch.device) -> ICGANGenerator:
    """Load `PATH[?instances=FILE]`."""
    path, options = split_options(text, {"instances": ""})
    network = load_network(Path(path).expanduser())
    classes = network.shared.num_embeddings
    dim = network.shared_feat.in_features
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


def neutral_instances(classes: int, dim: int) -> Instances:
    """For every class, the constant unit vector: the centre of the orthant in which pooled ReLU features lie."""
    return Instances(torch.full((classes, dim), dim**-0.5), torch.arange(classes))


def read_instances(file: Path, classes: int, dim: int) -> Instances:
    """Read `features` `[n, dim]` and optional `labels` `[n]`. Without labels, rows and classes are paired in turn."""
    fix = (
        f"Give a .safetensors file with 'features' [n, {dim}] and, if known, integer 'labels' [n], or a plain .npy "
        "array of features. IC-GAN's own .npy files are pickles: docs/how-to/generators.md converts them."
    )
    try:
        if file.suffix == ".npy":
            tensors = {"features": torch.from_numpy(np.load(file, allow_pickle=False))}
        else:
            tensors = load_file(file)
    except (OSError, EOFError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(f"Cannot read instance features from {file}: {error}. {fix}") from error
    features = tensors.get("features")
    labels = tensors.get("labels")
    if features is None or features.shape[1:] != (dim,) or len(features) == 0:
        shapes = {key: list(tensor.shape) for key, tensor in tensors.items()}
        raise UserError(f"{file} holds {shapes}, not instance features. {fix}")
    features = features.float()
    if not (features.isfinite().all() and features.any(dim=1).all()):
        raise UserError(f"Some instance features in {file} are zero or not finite. Remove those rows.")
    features = functional.normalize(features, dim=1)
    if labels is None:
        pairs = torch.arange(max(classes, len(features)))
        return Instances(features[pairs % len(features)], pairs % classes)
    if labels.shape != (len(features),) or not torch.isin(labels, torch.arange(classes)).all():
        raise UserError(f"The labels in {file} do not fit. Give one whole number from 0 to {classes - 1} for each row.")
    return Instances(features, labels.long())
