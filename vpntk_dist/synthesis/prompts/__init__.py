"""What `fit` trains. Each module's `PLUGIN` is a `Prompt`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from vpntk_dist.common import plugins
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.embedding.extractors import POOLED
from vpntk_dist.embedding.feature_map import FeatureMap, signal_names
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release
from vpntk_dist.synthesis.objective import Objective, released_targets, shares
from vpntk_dist.synthesis.settings import Settings


@dataclass(frozen=True)
class Context:
    release: Release
    feature_map: FeatureMap
    settings: Settings
    ranks: Ranks
    generator: str | None = None
    cache: str | Path | None = None


class Prompt(nn.Module):
    """Turns labels [n] and standard normal noise [n, noise_dim] into images [n, 3, size, size] in [0, 1].

    A row's output may depend on nothing but its own label and noise, so that micro-batches and ranks are exact. Every
    parameter must take part in every forward pass. The constructor takes only `config`, which is public JSON, and
    `state_dict` holds the rest.
    """

    defaults: ClassVar[Settings]
    output: ClassVar[str] = "images"
    #: Whether a step can be recorded as a CUDA graph: it never waits for the device, nor changes the objective.
    recordable: ClassVar[bool] = False
    noise_dim: int

    def __init__(self, config: Json) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def start(cls, context: Context) -> Self:
        """The untrained prompt for a release, the same on every rank. Torch's global generator has been seeded."""
        raise NotImplementedError

    def attach(self, generator: str | None, device: torch.device) -> None:
        """Load whatever a saved prompt needs and does not hold."""

    def use_autoencoder(self, name: str, device: torch.device) -> None:
        """Sample in an autoencoder's latent space from now on."""
        raise UserError("--autoencoder is for a model that was fitted with --prompt blend. Leave it out.")

    def objective(self, context: Context) -> Objective:
        return Objective(released_targets(context.release), shares(context.release), context.settings.loss)

    def penalty(self) -> Tensor | float:
        """What `alpha` multiplies."""
        return 0.0

    def signals(self, output: Tensor, feature_map: FeatureMap, specs: Sequence[ViewSpec]) -> Tensors:
        return feature_map.signals(output, signal_names(specs))

    def micro_batch(self, device: torch.device) -> int:
        """How many rows to run at once, unless the user says."""
        return max(1, (2**23 if device.type == "cuda" else 2**19) // max(32, self.config["size"]) ** 2)


class FeaturePrompt(Prompt):
    """Yields unit vectors [n, d]: an image's pooled features normalised, less `centre`, and normalised again."""

    output = "features"
    recordable = True
    centre: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.register_buffer("centre", torch.zeros(config["width"]))

    def signals(self, output: Tensor, feature_map: FeatureMap, specs: Sequence[ViewSpec]) -> Tensors:
        return {POOLED: output + self.centre}

    def micro_batch(self, device: torch.device) -> int:
        return 2**14


def require_views(release: Release, prompt: str, *names: str) -> None:
    if not set(names) <= {view.name for view in release.recipe.views}:
        raise UserError(f"--prompt {prompt} cannot be fitted to a {release.recipe.preset} release. Leave --prompt out.")


def load_prompt(name: str) -> type[Prompt]:
    return plugins.load(__name__, name, "--prompt")
