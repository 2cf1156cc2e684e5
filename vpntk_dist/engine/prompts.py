"""What `fit` trains, and the settings of one fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import Options
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.registry import PROMPTS
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.objective import Objective, released_targets, shares
from vpntk_dist.release.recipe import ViewSpec
from vpntk_dist.release.release import Release

#: How many samples `run` makes, unless the user or the prompt says. It does not depend on the private count.
USUAL_COUNT = 20_000
LARGEST_BLOCK = 1024
#: About how many pixels a micro-batch holds. Images below the side count as that large.
GPU_PIXELS = 2**23
CPU_PIXELS = 2**19
SMALLEST_SIDE = 32
FEATURE_ROWS = 2**14


@dataclass(frozen=True)
class Settings:
    """Everything that the trained prompt depends on, besides the release. A prompt may add fields of its own."""

    steps: int
    #: Synthetic samples in one step, over all ranks. It is raised until each class has 2 in each part.
    batch_size: int
    lr: float
    loss: str = "mmd"
    optimizer: str = "adam"
    #: The weight of the penalty on a prompt's norm.
    alpha: float = 0.0
    seed: int = 0
    #: How many public images of each class are drawn from the generator, once.
    bank: int = 256
    #: With 2 parts, the squared distance is the product of two half-batches' errors, which has no bias. With 1 it
    #: is the plain square, which also rewards samples for being alike.
    parts: int = 1
    #: The steepness of the sigmoid that stands in for a ReLU's mask when an NTK view is differentiated.
    surrogate: float = 0.0
    #: Whether the learning rate falls to zero along half a cosine.
    decay: bool = False

    def overridden(self, options: Options) -> "Settings":
        """With each value that the user gave."""
        given = {name: value for name, value in options.keywords().items() if value is not None}
        return replace(self, **{name: given[name] for name in vars(self) if name in given})


@dataclass(frozen=True)
class Context:
    release: Release
    feature_map: FeatureMap
    settings: Settings
    ranks: Ranks
    generator: str | None = None
    cache: str | Path | None = None
    #: What a text-to-image generator is asked for.
    caption: str | None = None


@dataclass(frozen=True)
class SampleBlock:
    """What `sample` asks of a prompt in one call. It is the same on whichever rank it falls to."""

    labels: Tensor
    noise: Tensor
    #: For any further draws. Torch's global generators start from it too.
    seed: int
    #: The user's `--effort`, by which the work is multiplied.
    effort: float
    #: Long work calls `report(share, loss=…)` often, with the share of the block that is done.
    report: Callable[..., None]
    #: The rows in the whole set.
    count: int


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
    #: Whether `draw` makes a block's rows together. Blocks then have one size, and hold runs of one class.
    joint: ClassVar[bool] = False
    #: Whether `draw` heeds `--effort`.
    has_effort: ClassVar[bool] = False
    #: Whether the model keeps a copy of its release, so that `sample` can call `prepare`.
    needs_release: ClassVar[bool] = False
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

    def bank_images(self) -> Tensor | None:
        """The public images that its samples start from, as uint8 [n, 1 or 3, side, side], if it holds any."""
        return None

    def objective(self, context: Context) -> Objective:
        return Objective(released_targets(context.release), shares(context.release), context.settings.loss)

    def penalty(self) -> Tensor | float:
        """What `alpha` multiplies."""
        return 0.0

    def signals(self, output: Tensor, feature_map: FeatureMap, specs: Sequence[ViewSpec]) -> Tensors:
        return feature_map.signals(output, signal_names(specs))

    def micro_batch(self, device: torch.device) -> int:
        """How many rows to run at once, unless the user says."""
        pixels = GPU_PIXELS if device.type == "cuda" else CPU_PIXELS
        return max(1, pixels // max(SMALLEST_SIDE, self.config["size"]) ** 2)

    @classmethod
    def usual_count(cls, device: torch.device, size: int) -> int:
        """How many samples of that side suit this kind of device."""
        return USUAL_COUNT

    def prepare(self, context: Context) -> None:
        """With `needs_release`, every rank calls this once before it draws."""

    def block_size(self, device: torch.device) -> int:
        """The most rows that `draw` is given. A block is saved when it is done, so it should take a minute at most."""
        return min(LARGEST_BLOCK, self.micro_batch(device))

    def draw(self, block: SampleBlock) -> Tensor:
        """A block's samples. An override may take gradients, and may not wait for other ranks."""
        with torch.no_grad():
            return self(block.labels, block.noise)

    def draw_at(self, size: int) -> None:
        """For `sample --size`, once, before `prepare`. Images that `draw` makes larger than this are reduced to it.

        An override may save work by drawing smaller ones. It calls this first.
        """
        if self.output != "images":
            raise UserError("This model yields feature vectors, which have no side. Leave --size out.")
        if size > self.config["size"]:
            raise UserError(f"This model holds no detail beyond {self.config['size']} px. Give at most that as --size.")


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
        return FEATURE_ROWS


def require_views(release: Release, prompt: str, *names: str) -> None:
    if not set(names) <= {view.name for view in release.recipe.views}:
        raise UserError(f"--prompt {prompt} cannot be fitted to a {release.recipe.preset} release. Leave --prompt out.")


def load_prompt(name: str) -> type[Prompt]:
    return PROMPTS.load(name)


def start_prompt(name: str, context: Context) -> Prompt:
    with seeds.seeded(seeds.derive("prompt", context.settings.seed), context.ranks.device):
        return load_prompt(name).start(context).to(context.ranks.device)
