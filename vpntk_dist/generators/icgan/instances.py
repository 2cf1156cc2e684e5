"""The instance features on which IC-GAN is conditioned, beside the class."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from vpntk_dist.common.errors import UserError


@dataclass(frozen=True)
class Instances:
    """Pairs of a unit-norm feature vector and the checkpoint's class that goes with it."""

    features: Tensor
    labels: Tensor


def neutral_instances(classes: int, dim: int) -> Instances:
    """For every class, the constant unit vector: the centre of the orthant in which pooled ReLU features lie."""
    return Instances(torch.full((classes, dim), dim**-0.5), torch.arange(classes))


def read_instances(file: Path, classes: int, dim: int) -> Instances:
    """Read `features` `[n, dim]` and optional `labels` `[n]`. Without labels, rows and classes are paired in turn."""
    fix = (
        f"Give a .safetensors file with 'features' [n, {dim}] and, if known, integer 'labels' [n], or a plain .npy "
        "array of features. IC-GAN's own .npy files are pickles: docs/generators.md shows how to convert them."
    )
    try:
        if file.suffix == ".npy":
            tensors = {"features": torch.from_numpy(np.load(file, allow_pickle=False))}
        else:
            tensors = load_file(file)
    except (OSError, EOFError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(f"Cannot read instance features from {file}: {error}. {fix}") from error
    features, labels = tensors.get("features"), tensors.get("labels")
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
