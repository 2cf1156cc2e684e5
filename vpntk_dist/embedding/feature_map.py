"""Images to sources, and sources to each view's sums. The private pass and prompt training share this code."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vpntk_dist.common import plugins
from vpntk_dist.common.errors import UserError, require_choice
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.embedding.extractors import POOLED, Extractor, load_extractor, reads_extractor
from vpntk_dist.embedding.recipe import COUNT, Recipe, ViewSpec
from vpntk_dist.embedding.spectrum import Spectrum
from vpntk_dist.embedding.style import Style
from vpntk_dist.embedding.views import Target, View, unit
from vpntk_dist.embedding.weights import Weights, find_weights

PIXELS = "pixels"
BACKENDS = ("auto", "triton", "torch")
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
#: The most numbers in one release. Their float64 sums take 2 GiB on each rank.
MAX_NUMBERS = 2**28


@dataclass(frozen=True)
class Compute:
    """Where and how a feature map runs. None of it changes the map beyond rounding."""

    device: torch.device
    backend: str = "auto"
    #: The extractor's. `auto` is fp16 on a GPU and fp32 on a CPU.
    precision: str = "auto"

    def __post_init__(self) -> None:
        require_choice("--backend", self.backend, BACKENDS)
        require_choice("--precision", self.precision, ("auto", *PRECISIONS))

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS.get(self.precision, torch.float16 if self.device.type == "cuda" else torch.float32)


class FeatureMap:
    def __init__(self, recipe: Recipe, classes: int, compute: Compute, weights: Weights | str | None = None) -> None:
        """`weights` says where the recipe's extractor is, if its name is not enough."""
        self.recipe, self.classes, self.compute = recipe, classes, compute
        self._weights = weights
        #: What computes the extractor's sources. The private pass may put a compiled form here.
        self.extract: Callable[[Tensor, Collection[str]], Tensors] = lambda *args: self.extractor(*args)

    @cached_property
    def extractor(self) -> Extractor:
        spec, weights = self.recipe.extractor, self._weights
        assert spec is not None
        if not isinstance(weights, Weights):
            weights = find_weights(weights or spec.name, spec.sha256)
        return load_extractor(weights, spec.side, self.compute.device, self.compute.dtype)

    @cached_property
    def style(self) -> Style:
        return Style(Spectrum(self.recipe.size)).to(self.compute.device)

    @cached_property
    def views(self) -> dict[str, View]:
        blank = torch.zeros(1, 3, self.recipe.size, self.recipe.size, device=self.compute.device)
        try:
            with torch.no_grad():
                sources = self.sources(blank, source_names(self.recipe.views))
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise UserError(
                f"The extractor cannot serve --preset {self.recipe.preset} at this size ({error!r}). "
                "Choose another --extractor or --size."
            ) from None
        views = {}
        for spec in self.recipe.views:
            shape = () if spec.kind == COUNT else tuple(sources[spec.source].shape[1:])
            view = plugins.load("vpntk_dist.embedding.views", spec.kind, "A view's kind")
            views[spec.name] = view(spec, shape, self.recipe.seed).to(self.compute.device)
        if (numbers := sum(self.groups(view.spec) * view.dim for view in views.values())) > MAX_NUMBERS:
            raise UserError(
                f"This release would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
                "Choose a smaller --size, fewer classes or another --preset."
            )
        return views

    def groups(self, spec: ViewSpec) -> int:
        return self.classes if spec.by_class else 1

    def sources(self, images: Tensor, names: Collection[str]) -> Tensors:
        """The named sources of images [n, 3, size, size] in [0, 1]. `pooled` has norm 1."""
        found = {PIXELS: images}
        if deep := tuple(name for name in names if reads_extractor(name)):
            found |= self.extract(images, deep)
        if POOLED in found:
            found[POOLED] = unit(found[POOLED])
        if rest := [name for name in names if name not in found]:
            spectrum = self.style.spectrum
            makers: dict[str, Callable[[Tensor], Tensor]]
            makers = {
                "spectrum": spectrum.fine,
                "coarse": lambda own: torch.cat([self.style(own), spectrum.lowest(own)], 1),
                "tints": spectrum.tints,
                "style": self.style,
            }
            coefficients = spectrum.from_images(images.float())
            found |= {name: makers[name](coefficients) for name in rest}
        return {name: found[name] for name in names}

    def sums(
        self,
        specs: Iterable[ViewSpec],
        sources: Tensors,
        labels: Tensor,
        weights: Tensor,
        *,
        parts: tuple[Tensor, int] | None = None,
        surrogate: float = 0.0,
    ) -> Tensors:
        """Each view's fp32 sums [groups, dim], without its share.

        `parts` is each row's part of the batch and the number of parts. It gives sums [parts × groups, dim].
        """
        part, count = parts or (torch.zeros_like(labels), 1)
        by_class = part * self.classes + labels
        sums = {}
        for spec in specs:
            view, groups = self.views[spec.name], by_class if spec.by_class else part
            target = Target(groups, weights, count * self.groups(spec), self.compute.backend, surrogate)
            rows = weights if spec.kind == COUNT else view.rows(sources[spec.source], labels)
            sums[spec.name] = view.sums(rows, target)
        return sums

    def set_centres(self, centre: Callable[[str], Tensor]) -> None:
        """Give the second stage's views their centres, which must come from released values."""
        for view in self.views.values():
            if view.spec.centre is not None:
                view.centre = centre(view.spec.centre).float().to(self.compute.device)


def source_names(specs: Iterable[ViewSpec]) -> list[str]:
    return sorted({spec.source for spec in specs if spec.kind != COUNT})
