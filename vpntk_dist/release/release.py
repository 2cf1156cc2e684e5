"""The release: noisy sums and their public description."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import SUMMARIES
from vpntk_dist.common.storage import Json, new_folder, read_json, write_json
from vpntk_dist.common.tensors import Tensors, prefixed, read_tensors, under, write_tensors
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.noise import grid_step
from vpntk_dist.privacy.statement import stated_guarantee, write_statement
from vpntk_dist.release import older
from vpntk_dist.release.recipe import BICUBIC, BILINEAR, COUNT, ROLES, Recipe, ViewSpec

DESCRIPTION = "release.json"
TENSORS = "release.safetensors"
#: The prefixes of stored public weights, and of each site's own sums in a merged release.
_PINNED = "pinned"
_SITE = "site"
_TINY = 1e-30
PREPROCESSING = "upright by EXIF, {square}, RGB in [0, 1], {resizing}"
RESIZING = {
    BILINEAR: "bilinear to size (antialiased when reducing)",
    BICUBIC: "reduced to size by an antialiased bilinear filter, or enlarged by Pillow's bicubic one",
}
#: By `pack --fit`.
SQUARES = {
    "crop": "central square",
    "pad": "centred in a black square",
    "auto": "central square if that drops at most a fifth, else centred in a black square",
}


@dataclass(frozen=True)
class Release:
    recipe: Recipe
    guarantee: Guarantee
    classes: tuple[str, ...]
    #: By view: float64 [classes or 1, dim], with each view's scale included.
    sums: Tensors
    #: Public facts for the description and the statement, such as its `id` and `date`. It may be empty.
    record: Json = field(default_factory=dict)
    #: Public weights, as `VIEW.NAME`.
    pinned: Tensors = field(default_factory=dict)
    #: Where views and signals may keep what they work out from `sums`, so that each round need not start over.
    memo: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    #: Of a merged release, each site's own. `sums` then holds their totals.
    sites: tuple["Release", ...] = ()

    @property
    def sources(self) -> tuple["Release", ...]:
        """The releases whose rounds followed from one another: each site's, or else this one."""
        return self.sites or (self,)

    @property
    def noise_std(self) -> float:
        """On each coordinate of `sums`."""
        return self.guarantee.noise_std * math.sqrt(len(self.sources))

    def before(self, round: int) -> "Release":
        """What is known when a round begins."""
        earlier = {view.name for view in self.recipe.views if view.round < round}
        return replace(self, sums={name: sums for name, sums in self.sums.items() if name in earlier})

    def noise(self, view: str) -> float:
        """The deviation of the noise on each coordinate of a view, once its scale is taken out."""
        return self.noise_std / self.recipe.view(view).scale

    def counts(self) -> Tensor:
        """The noisy number of units in each class, floored at half of its own noise and at 1."""
        counts = self.sums[COUNT][:, 0] / self.recipe.view(COUNT).scale
        return counts.clamp_min(max(1.0, self.noise(COUNT) / 2))

    def proportions(self, view: str = COUNT) -> Tensor:
        """The share of the data in each of a view's groups: the classes, or one group of everything."""
        counts = self._group_counts(view)
        return counts / counts.sum()

    def _group_counts(self, view: str) -> Tensor:
        return self.counts() if self.recipe.view(view).by_class else self.counts().sum(0, keepdim=True)

    def mean(self, view: str) -> tuple[Tensor, Tensor]:
        """A view's noisy means [groups, dim], and the deviation of their noise [groups, 1]."""
        counts = self._group_counts(view)[:, None]
        return self.sums[view] / (self.recipe.view(view).scale * counts), self.noise(view) / counts

    def centre(self, view: str) -> Tensor:
        """What later views subtract: a `mean` view in its signal's units, with what is mostly noise shrunk away."""
        mean, noise = self.mean(view)
        overall = self.proportions(view) @ mean
        overall = overall / overall.norm().clamp_min(1)
        spread = (mean - overall).square().mean(1, keepdim=True).clamp_min(_TINY)
        centre = overall + (mean - overall) * (1 - noise.square() / spread).clamp_min(0)
        return centre * (self.recipe.view(view).radius or 1)

    def describe(self) -> Json:
        grid = grid_step(self.guarantee.noise_std)
        square = SQUARES[self.recipe.reading.get("fit", "crop")]
        preprocessing = PREPROCESSING.format(square=square, resizing=RESIZING[self.recipe.enlarging])
        noise = {"noise_std": self.noise_std, "grid_step": grid, "preprocessing": preprocessing}
        terms = {**asdict(self.guarantee), "classes": list(self.classes), **noise}
        for name in SUMMARIES.names():
            if summary := SUMMARIES.load(name)(self):
                terms[name] = summary
        return {**terms, "rounds": len(self.recipe.rounds), **_whole_recipe(self.recipe), "record": self.record}

    def save(self, out: Path) -> None:
        with new_folder(out) as folder:
            write_tensors(folder / TENSORS, self._stored() | prefixed(_PINNED, self.pinned))
            write_json(folder / DESCRIPTION, "release", self.describe(), covers=[TENSORS])
            write_statement(folder, self.describe(), "release")

    @staticmethod
    def load(folder: str | Path) -> "Release":
        folder = Path(folder).expanduser()
        description = read_json(folder / DESCRIPTION, "release")
        recipe, guarantee, classes = parse_description(description, folder)
        tensors = read_tensors(folder / TENSORS)
        record = description.get("record", {})

        def read(stored: Tensors, record: Json, sites: tuple[Release, ...] = ()) -> Release:
            sums = {view.name: _checked(view, stored, len(classes), folder) for view in recipe.views}
            return Release(recipe, guarantee, classes, sums, record, under(_PINNED, tensors), sites=sites)

        sites = (read(under(f"{_SITE}{number}", tensors), own) for number, own in enumerate(record.get("sites", ())))
        return read(tensors, record, tuple(sites))

    def _stored(self) -> Tensors:
        tensors = {view.tensor: self.sums[view.name] for view in self.recipe.views}
        for number, site in enumerate(self.sites):
            tensors |= prefixed(f"{_SITE}{number}", site._stored())
        return tensors


def _checked(view: ViewSpec, tensors: Tensors, classes: int, folder: Path) -> Tensor:
    sums = tensors.get(view.tensor, torch.empty(0))
    if sums.ndim != 2 or len(sums) != (classes if view.by_class else 1) or not sums.isfinite().all():
        raise UserError(f"{folder / TENSORS} does not hold {view.tensor} as described. Restore it from a copy.")
    return sums


def describe_recipe(recipe: Recipe) -> Json:
    """What a recipe is known by, in a plan or a job's name. One recipe has the same description in every version."""
    described = _whole_recipe(recipe)
    return described | {"views": [older.without_implied_options(view) for view in described["views"]]}


def _whole_recipe(recipe: Recipe) -> Json:
    """In the files, a view's signal has the key `source`, and each extractor stands under its role."""
    described = msgspec.to_builtins(recipe)
    described |= described.pop("others")
    for role in recipe.by_role if recipe.enlarging == BILINEAR else ():  # Earlier versions left it unsaid.
        described[role].pop("enlarging", None)
    views = [{"source" if key == "signal" else key: v for key, v in view.items()} for view in described["views"]]
    return described | {"views": views}


def parse_recipe(description: Json) -> Recipe:
    """Undo `describe_recipe`, or read the recipe in a release's description."""
    description = older.upgraded_recipe(description)
    views = [view | {"signal": view.get("source")} for view in description["views"]]
    others = {role: description[role] for role in ROLES[1:] if description.get(role)}
    return msgspec.convert(description | {"views": views, "others": others}, Recipe)


def parse_description(description: Json, where: Path) -> tuple[Recipe, Guarantee, tuple[str, ...]]:
    """Undo `Release.describe`."""
    try:
        classes = msgspec.convert(description.get("classes"), tuple[str, ...])
        return parse_recipe(description), stated_guarantee(description, where), classes
    except msgspec.ValidationError as error:
        raise UserError(f"The description in {where} is damaged: {error}. Restore it from a copy.") from None
