"""A synthetic set of feature vectors, and how to take a real image into their space."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.embedding.release import parse_description

DESCRIPTION, TENSORS = "features.json", "features.safetensors"
MAPPING = "preprocess as the release says, take the extractor's pooled features, normalise, subtract centre, normalise"


@dataclass(frozen=True)
class FeatureSet:
    features: Tensor
    labels: Tensor
    centre: Tensor
    #: The release's description, which names the classes, the size and the extractor.
    release: Json

    def save(self, folder: Path) -> None:
        write_tensors(folder / TENSORS, {"features": self.features, "labels": self.labels})
        description = {"classes": self.release["classes"], "count": len(self.labels), "mapping": MAPPING}
        write_json(
            folder / DESCRIPTION, "feature set", description | {"release": self.release, "centre": self.centre.tolist()}, covers=[TENSORS]
        )

    @staticmethod
    def load(folder: Path) -> "FeatureSet":
        description = read_json(folder / DESCRIPTION, "feature set", ("release", "centre", "count"))
        _, _, classes = parse_description(description["release"], folder)
        tensors, centre = read_tensors(folder / TENSORS), torch.tensor(description["centre"])
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        expected = {"features": (description["count"], len(centre)), "labels": (description["count"],)}
        if shapes != expected or not torch.isin(tensors["labels"], torch.arange(len(classes))).all():
            raise UserError(f"The tensors in {folder} do not match its description. Restore it from a copy.")
        return FeatureSet(tensors["features"], tensors["labels"], centre, description["release"])
