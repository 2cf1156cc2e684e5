"""Images to signals, and signals to each view's sums. The private pass and prompt training share this code."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import VIEWS
from vpntk_dist.common.tensors import Tensors, prefixed, under
from vpntk_dist.engine.compute import Compute as Compute
from vpntk_dist.engine.extractors import POOLED, Extractor, reads_extractor
from vpntk_dist.engine.precision import accurate_extractor
from vpntk_dist.engine.signals import Signal, ancestry, find_signal, load_signal
from vpntk_dist.engine.views import Target, View, unit
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.release.recipe import COUNT, Recipe, ViewSpec
from vpntk_dist.release.recipe import PIXELS as PIXELS
from vpntk_dist.release.release import Release
from vpntk_kernels import fastest_dtype

#: The most numbers in one release. Their float64 sums take 2 GiB on each rank.
MAX_NUMBERS = 2**28


class FeatureMap:
    def __init__(self, recipe: Recipe, classes: int, compute: Compute, weights: Weights | str | None = None) -> None:
        """`weights` says where the recipe's extractor is, if its name is not enough."""
        self.recipe, self.classes, self.compute = recipe, classes, compute
        self._weights = weights
        self._makers: dict[str, Signal] = {}
        #: What computes the extractor's signals. The private pass may put a compiled form here.
        self.extract: Callable[[Tensor, Collection[str]], Tensors] = lambda *args: self.extractor(*args)

    @cached_property
    def extractor(self) -> Extractor:
        spec, weights = self.recipe.extractor, self._weights
        assert spec is not None
        if not isinstance(weights, Weights):
            weights = find_weights(weights or spec.name, spec.sha256)
        return accurate_extractor(weights, spec.side, self.layers or [POOLED], self.compute)

    @cached_property
    def layers(self) -> list[str]:
        """The extractor's outputs that the views depend on."""
        return list(filter(reads_extractor, ancestry(signal_names(self.recipe.views), self.recipe.signals)))

    @cached_property
    def views(self) -> dict[str, View]:
        blank = torch.zeros(1, 3, self.recipe.size, self.recipe.size, device=self.compute.device)
        try:
            with torch.no_grad():
                signals = self.signals(blank, signal_names(self.recipe.views))
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
            if self.recipe.extractor is None:
                raise
            raise UserError(
                f"The extractor cannot serve --preset {self.recipe.preset} at this size ({error!r}). "
                "Choose another --extractor or --size."
            ) from None
        views, numbers = {}, 0
        for spec in self.recipe.views:
            shape = () if spec.kind == COUNT else tuple(signals[spec.signal].shape[1:])
            view = VIEWS.load(spec.kind)
            views[spec.name] = view(spec, shape, self.recipe.seed).to(self.compute.device)
            numbers += self.groups(spec) * views[spec.name].dim
        if numbers > MAX_NUMBERS:
            raise UserError(
                f"This release would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
                "Choose a smaller --size, fewer classes or another --preset."
            )
        return views

    def groups(self, spec: ViewSpec) -> int:
        return self.classes if spec.by_class else 1

    def signals(self, images: Tensor, names: Collection[str]) -> Tensors:
        """The named signals of images [n, 1 or 3, size, size] in [0, 1]. `pooled` has norm 1."""
        grey = self.recipe.channels == 1
        return self.derive({PIXELS: images.mean(1, keepdim=True) if grey else images.expand(-1, 3, -1, -1)}, names)

    def derive(self, known: Tensors, names: Collection[str]) -> Tensors:
        """The named signals, from those that are known."""
        found, missing = dict(known), self.route(names, known)
        if deep := tuple(name for name in missing if reads_extractor(name)):
            found |= self.extract(found[PIXELS].expand(-1, 3, -1, -1), deep)
            if POOLED in deep:
                found[POOLED] = unit(found[POOLED])
        for name in missing:
            if spec := find_signal(name, self.recipe.signals):
                inputs = [found[need] for need in spec.needs]
                if name not in self._makers:
                    shapes = [tuple(tensor.shape[1:]) for tensor in inputs]
                    self._makers[name] = load_signal(spec.kind)(spec, shapes, self.recipe).to(self.compute.device)
                found[name] = self._makers[name](*inputs)
        return {name: found[name] for name in names}

    def needs(self, name: str) -> tuple[str, ...]:
        spec = find_signal(name, self.recipe.signals)
        return spec.needs if spec else () if name == PIXELS else (PIXELS,)

    def route(self, names: Iterable[str], known: Collection[str]) -> list[str]:
        """What has to be computed to get from `known` to `names`, in order. The pixels stand for decoding."""
        steps = [step for name in names if name not in known for step in (*self.route(self.needs(name), known), name)]
        return list(dict.fromkeys(steps))

    def sums(
        self,
        specs: Iterable[ViewSpec],
        signals: Tensors,
        labels: Tensor,
        weights: Tensor,
        *,
        parts: tuple[Tensor, int] | None = None,
        surrogate: float = 0.0,
    ) -> Tensors:
        """Each view's fp32 sums [groups, dim], without its scale.

        `parts` is each row's part of the batch and the number of parts. It gives sums [parts × groups, dim].
        """
        part, count = parts or (torch.zeros_like(labels), 1)
        by_class = part * self.classes + labels
        backend = self.compute.backend
        dtype = torch.float32 if self.compute.precision == "fp32" else fastest_dtype(backend, labels.device)
        sums = {}
        for spec in specs:
            view, groups = self.views[spec.name], by_class if spec.by_class else part
            target = Target(groups, weights, count * self.groups(spec), backend, surrogate, labels, dtype)
            rows = weights if spec.kind == COUNT else view.rows(signals[spec.signal], labels)
            sums[spec.name] = view.sums(rows, target)
        return sums

    def adapt(self, release: Release, round: int) -> None:
        """Set up a round's views, and the signals that it is the first to read. They see only the rounds before it."""
        views, earlier = [self.views[spec.name] for spec in self.recipe.views_of(round)], release.before(round)
        signals = [self._makers[name] for name, first in self._first_rounds.items() if first == round]
        parts: list[Signal | View] = [*signals, *views]
        for part in parts:
            part.adapt(earlier)
            part.to(self.compute.device)

    def adapt_all(self, release: Release) -> None:
        """Become the feature map that a finished release was made with."""
        for name, view in self.views.items():
            view.restore(under(name, release.pinned))
        for round in self.recipe.rounds:
            self.adapt(release, round)

    def pinned(self) -> Tensors:
        """The public weights that a release has to store."""
        return {key: t for name, view in self.views.items() for key, t in prefixed(name, view.pinned()).items()}

    def ready_from(self, name: str) -> int:
        """The first round in which a signal can be computed. It is 0 for a function of the image alone."""
        return max((self._first_rounds.get(part, 0) for part in ancestry([name], self.recipe.signals)), default=0)

    def needed_after(self, round: int) -> list[str]:
        """What has to be kept from this round, so that no later one decodes or computes anything again."""

        def nearest(name: str) -> list[str]:
            return [name] if self.ready_from(name) <= round else [n for need in self.needs(name) for n in nearest(need)]

        later = signal_names(view for view in self.recipe.views if view.round > round)
        return sorted({kept for name in later for kept in nearest(name)})

    @cached_property
    def _first_rounds(self) -> dict[str, int]:
        """For each signal that adapts, the first round that reads it. Each comes after those that it needs."""
        first: dict[str, int] = {}
        for round in self.recipe.rounds:
            for name in ancestry(signal_names(self.recipe.views_of(round)), self.recipe.signals):
                spec = find_signal(name, self.recipe.signals)
                if spec and load_signal(spec.kind).adapt is not Signal.adapt:
                    first.setdefault(name, round)
        return first


def signal_names(specs: Iterable[ViewSpec]) -> list[str]:
    return sorted({spec.signal for spec in specs if spec.kind != COUNT})


def open_feature_map(release: Release, compute: Compute, extractor: str | None = None) -> FeatureMap:
    """The feature map that a release was made with."""
    feature_map = FeatureMap(release.recipe, len(release.classes), compute, extractor)
    if any(view.dim != release.sums[name].shape[1] for name, view in feature_map.views.items()):
        raise UserError("The release's tensors do not match its description. Restore it from a copy.")
    feature_map.adapt_all(release)
    return feature_map
