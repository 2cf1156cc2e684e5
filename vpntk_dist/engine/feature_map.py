"""Images to signals, and signals to each view's sums. The private pass and prompt training share this code."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.monitor import timed
from vpntk_dist.common.registry import VIEWS
from vpntk_dist.common.tensors import Tensors, prefixed, under
from vpntk_dist.engine.compute import Compute as Compute
from vpntk_dist.engine.extractors import POOLED, Extractor
from vpntk_dist.engine.precision import accurate_extractor
from vpntk_dist.engine.resampling import resize
from vpntk_dist.engine.signals import Signal, ancestry, find_signal, load_signal, taps
from vpntk_dist.engine.views import Target, View, unit
from vpntk_dist.engine.weights import Weights, find_weights
from vpntk_dist.release.recipe import COUNT, FIRST, Recipe, Tap, ViewSpec, flag_of
from vpntk_dist.release.recipe import PIXELS as PIXELS
from vpntk_dist.release.release import Release
from vpntk_kernels import BLOCK_ROWS, fastest_dtype

#: The most numbers in one release. Their float64 sums take 2 GiB on each rank.
MAX_NUMBERS = 2**28
#: Rows of up to so many numbers take little space, and are never rounded.
SHORT_ROW = 1024
#: Where a recipe's extractors are, if their names are not enough: the first one's weights, or any by role.
Whereabouts = Weights | str | Mapping[str, Weights | str | None] | None


class FeatureMap:
    def __init__(self, recipe: Recipe, classes: int, compute: Compute, weights: Whereabouts = None) -> None:
        self.recipe = recipe
        self.classes = classes
        self.compute = compute
        self._weights = weights if isinstance(weights, Mapping) else {FIRST: weights}
        self._extractors: dict[str, Extractor] = {}
        self._makers: dict[str, Signal] = {}

    def sibling(self, recipe: Recipe | None = None) -> "FeatureMap":
        """A map that has not adapted yet, and shares this one's extractors. A `recipe` must name the same ones."""
        sibling = FeatureMap(recipe or self.recipe, self.classes, self.compute, self._weights)
        sibling._extractors = self._extractors
        return sibling

    @property
    def extractor(self) -> Extractor:
        return self.extractor_of(FIRST)

    def extractor_of(self, role: str) -> Extractor:
        """It is loaded on first use."""
        if role not in self._extractors:
            spec = self.recipe.by_role[role]
            weights = self._weights.get(role)
            if not isinstance(weights, Weights):
                weights = find_weights(weights or spec.name, spec.sha256, flag_of(role))
            outputs = self.outputs.get(role, [POOLED])
            self._extractors[role] = accurate_extractor(weights, spec.side, outputs, self.compute)
        return self._extractors[role]

    @cached_property
    def outputs(self) -> dict[str, list[str]]:
        """By role, the extractors' outputs that the views depend on, at any side."""
        read = taps(signal_names(self.recipe.views), self.recipe.signals)
        roles = dict.fromkeys(tap.role for tap in read)
        return {role: sorted({tap.output for tap in read if tap.role == role}) for role in roles}

    def side_of(self, tap: Tap) -> int:
        return self.extractor_of(tap.role).nearest_side(tap.side)

    def extract(self, images: Tensor, names: Collection[str]) -> Tensors:
        """The named taps of images [n, 3, any, any], with one pass for each extractor and side."""
        passes: dict[tuple[str, int], list[Tap]] = {}
        for tap in filter(None, map(Tap.of, names)):
            passes.setdefault((tap.role, self.side_of(tap)), []).append(tap)
        found: Tensors = {}
        for (role, side), wanted in passes.items():
            resized = resize(images, side, self.recipe.enlarging)
            outputs = self.extractor_of(role)(resized, {tap.output for tap in wanted}, side)
            if POOLED in outputs:
                outputs[POOLED] = unit(outputs[POOLED])
            found |= {tap.signal: outputs[tap.output] for tap in wanted}
        return found

    @cached_property
    def samples(self) -> Tensors:
        """One row of each signal on the way to the views, as the private pass would keep it."""
        blank = torch.zeros(1, 3, self.recipe.size, self.recipe.size, device=self.compute.device)
        try:
            with torch.no_grad():
                signals = self.signals(blank, ancestry(signal_names(self.recipe.views), self.recipe.signals))
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
            if self.recipe.extractor is None:
                raise
            raise UserError(
                f"The extractor cannot serve --preset {self.recipe.preset} at this size ({error!r}). "
                "Choose another --extractor or --size."
            ) from None
        return {name: self.narrowed(name, rows) for name, rows in signals.items()}

    @cached_property
    def views(self) -> dict[str, View]:
        views = {}
        numbers = 0
        for spec in self.recipe.views:
            shape = () if spec.kind == COUNT else tuple(self.samples[spec.signal].shape[1:])
            view = VIEWS.load(spec.kind)
            views[spec.name] = view(spec, shape, self.recipe.seed).to(self.compute.device)
            numbers += self.groups(spec) * views[spec.name].dim
        if numbers > MAX_NUMBERS:
            raise UserError(
                f"This release would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
                "Choose a smaller --size, fewer classes or another --preset."
            )
        return views

    def compile(self) -> None:
        """Run the extractors compiled from now on."""
        for role in self.outputs:
            self.extractor_of(role).use_compiled()

    def maker(self, name: str) -> Signal:
        """What computes a signal that the views depend on."""
        return self._makers[name]

    def groups(self, spec: ViewSpec) -> int:
        return self.classes if spec.by_class else 1

    def numbers(self, specs: Iterable[ViewSpec]) -> int:
        """How many numbers these views' sums hold."""
        return sum(self.groups(spec) * self.views[spec.name].dim for spec in specs)

    def is_unbatched(self, specs: Iterable[ViewSpec]) -> bool:
        return all(self.views[spec.name].unbatched for spec in specs)

    def narrowed(self, name: str, rows: Tensor) -> Tensor:
        """A signal's rows as they are kept."""
        return rows.half() if self._is_compact(name) and math.prod(rows.shape[1:]) > SHORT_ROW else rows

    def widened(self, name: str, rows: Tensor) -> Tensor:
        return rows.float() if self._is_compact(name) else rows

    def _is_compact(self, name: str) -> bool:
        return name in self._makers and self._makers[name].compact

    def signals(self, images: Tensor, names: Collection[str]) -> Tensors:
        """The named signals of images [n, 1 or 3, size, size] in [0, 1]. `pooled` has norm 1."""
        grey = self.recipe.channels == 1
        return self.derive({PIXELS: images.mean(1, keepdim=True) if grey else images.expand(-1, 3, -1, -1)}, names)

    @timed("extractor")
    def derive(self, known: Tensors, names: Collection[str], rounded: bool = False) -> Tensors:
        """The named signals, from those that are known. If `rounded`, each has the values that are kept of it."""
        found = dict(known)
        missing = self.route(names, known)
        if deep := list(filter(Tap.of, missing)):
            found |= self.extract(found[PIXELS].expand(-1, 3, -1, -1), deep)
        for name in missing:
            if spec := find_signal(name, self.recipe.signals):
                inputs = [found[need] for need in spec.needs]
                if name not in self._makers:
                    shapes = [tuple(tensor.shape[1:]) for tensor in inputs]
                    self._makers[name] = load_signal(spec.kind)(spec, shapes, self.recipe).to(self.compute.device)
                    self._makers[name].backend = self.compute.backend
                rows = self._makers[name](*inputs)
                found[name] = self.widened(name, self.narrowed(name, rows)) if rounded else rows
        return {name: found[name] for name in names}

    def needs(self, name: str) -> tuple[str, ...]:
        spec = find_signal(name, self.recipe.signals)
        return spec.needs if spec else () if name == PIXELS else (PIXELS,)

    def route(self, names: Iterable[str], known: Collection[str]) -> list[str]:
        """What has to be computed to get from `known` to `names`, in order. The pixels stand for decoding."""
        steps = [step for name in names if name not in known for step in (*self.route(self.needs(name), known), name)]
        return list(dict.fromkeys(steps))

    @timed("kernels")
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
            view = self.views[spec.name]
            groups = by_class if spec.by_class else part
            target = Target(groups, weights, count * self.groups(spec), backend, surrogate, labels, dtype)
            rows = weights if spec.kind == COUNT else view.rows(signals[spec.signal], labels)
            sums[spec.name] = view.sums(rows, target)
        return sums

    def wide_sums(self, specs: Iterable[ViewSpec], signals: Tensors, labels: Tensor, weights: Tensor) -> Tensors:
        """`sums` in float64, of which no more than a block of rows was added in fp32."""
        blocks = -(-len(labels) // BLOCK_ROWS)
        sums: Tensors = {}
        for spec in specs:
            if blocks == 1 or self.views[spec.name].unbatched:
                sums[spec.name] = self.sums([spec], signals, labels, weights)[spec.name].double()
            else:
                parts = torch.arange(len(labels), device=labels.device) // BLOCK_ROWS, blocks
                partial_sums = self.sums([spec], signals, labels, weights, parts=parts)[spec.name]
                sums[spec.name] = partial_sums.unflatten(0, (blocks, -1)).sum(0, dtype=torch.float64)
        return sums

    def adapt(self, release: Release, round: int) -> None:
        """Set up a round's views, and the signals that it is the first to read. They see only the rounds before it."""
        views = [self.views[spec.name] for spec in self.recipe.views_of(round)]
        earlier = release.before(round)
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
        return self.nearest(signal_names(view for view in self.recipe.views if view.round > round), round)

    def nearest(self, names: Iterable[str], round: int) -> list[str]:
        """On the way to each of these signals, the last that can be computed in this round and is worth keeping."""
        found: set[str] = set()
        for name in names:
            spec = find_signal(name, self.recipe.signals)
            is_kept = self.ready_from(name) <= round and (spec is None or load_signal(spec.kind).kept)
            found.update([name] if is_kept else self.nearest(self.needs(name), round))
        return sorted(found)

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


def open_feature_map(release: Release, compute: Compute, weights: Whereabouts = None) -> FeatureMap:
    """The feature map that a release was made with."""
    feature_map = FeatureMap(release.recipe, len(release.classes), compute, weights)
    if any(view.dim != release.sums[name].shape[1] for name, view in feature_map.views.items()):
        raise UserError("The release's tensors do not match its description. Restore it from a copy.")
    feature_map.adapt_all(release)
    return feature_map
