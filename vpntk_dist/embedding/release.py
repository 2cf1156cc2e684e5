"""The release: noisy sums and their public description."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, new_folder, read_json, write_bytes, write_json
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.embedding.recipe import COUNT, Recipe
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.noise import grid_step
from vpntk_dist.privacy.statement import STATEMENT, statement

DESCRIPTION, TENSORS = "release.json", "release.safetensors"
PREPROCESSING = "upright by EXIF, central square, RGB in [0, 1], bilinear to size (antialiased when reducing)"


@dataclass(frozen=True)
class Release:
    recipe: Recipe
    guarantee: Guarantee
    classes: tuple[str, ...]
    #: By view: float64 [classes or 1, dim], with √share included.
    sums: Tensors

    def noise(self, view: str) -> float:
        """The deviation of the noise on each coordinate of a view, once its share is taken out."""
        return self.guarantee.noise_std / math.sqrt(self.recipe.view(view).share)

    def counts(self) -> Tensor:
        """The noisy number of units in each class, floored at half of its own noise and at 1."""
        counts = self.sums[COUNT][:, 0] / math.sqrt(self.recipe.view(COUNT).share)
        return counts.clamp_min(max(1.0, self.noise(COUNT) / 2))

    def proportions(self, view: str = COUNT) -> Tensor:
        """The share of the data in each of a view's groups: the classes, or one group of everything."""
        counts = self._group_counts(view)
        return counts / counts.sum()

    def _group_counts(self, view: str) -> Tensor:
        return self.counts() if self.recipe.view(view).by_class else self.counts().sum(0, keepdim=True)

    def mean(self, view: str) -> tuple[Tensor, Tensor]:
        """A view's noisy means [groups, dim], and the deviation of their noise [groups, 1]."""
        spec, counts = self.recipe.view(view), self._group_counts(view)[:, None]
        return self.sums[view] / (math.sqrt(spec.share) * counts), self.noise(view) / counts

    def centre(self, view: str) -> Tensor:
        """What later views subtract: a `mean` view in its source's units, with what is mostly noise shrunk away."""
        mean, noise = self.mean(view)
        overall = self.proportions(view) @ mean
        overall = overall / overall.norm().clamp_min(1)
        spread = (mean - overall).square().mean(1, keepdim=True).clamp_min(1e-30)
        centre = overall + (mean - overall) * (1 - noise.square() / spread).clamp_min(0)
        return centre * (self.recipe.view(view).radius or 1)

    def describe(self) -> Json:
        noise_std = self.guarantee.noise_std
        noise = {"noise_std": noise_std, "grid_step": grid_step(noise_std), "preprocessing": PREPROCESSING}
        return {**asdict(self.guarantee), "classes": list(self.classes), **noise, **msgspec.to_builtins(self.recipe)}

    def save(self, out: Path) -> None:
        with new_folder(out) as folder:
            write_tensors(folder / TENSORS, {view.tensor: self.sums[view.name] for view in self.recipe.views})
            write_json(folder / DESCRIPTION, "release", self.describe())
            write_bytes(folder / STATEMENT, statement(self.guarantee, self.classes).encode())

    @staticmethod
    def load(folder: str | Path) -> "Release":
        folder = Path(folder)
        recipe, guarantee, classes = parse_description(read_json(folder / DESCRIPTION, "release"), folder)
        tensors = read_tensors(folder / TENSORS)
        for view in recipe.views:
            sums = tensors.get(view.tensor, torch.empty(0))
            if sums.ndim != 2 or len(sums) != (len(classes) if view.by_class else 1) or not sums.isfinite().all():
                raise UserError(f"{folder / TENSORS} does not hold {view.tensor} as described. Restore it from a copy.")
        return Release(recipe, guarantee, classes, {view.name: tensors[view.tensor] for view in recipe.views})


def parse_description(description: Json, where: Path) -> tuple[Recipe, Guarantee, tuple[str, ...]]:
    """Undo `Release.describe`."""
    try:
        classes = msgspec.convert(description.get("classes"), tuple[str, ...])
        return msgspec.convert(description, Recipe), msgspec.convert(description, Guarantee), classes
    except msgspec.ValidationError as error:
        raise UserError(f"The description in {where} is damaged: {error}. Restore it from a copy.") from None
