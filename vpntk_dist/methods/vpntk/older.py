"""The `vpntk` preset as format 2 released it: signals that its releases need, and the recipe of its unfinished jobs.

The values are history. A change to one misreads files whose budget is spent.
"""

from itertools import zip_longest

import torch
from torch import Tensor

from vpntk_dist.classifier.rounds import WAVELETS, Part, Rounds, head_rounds
from vpntk_dist.common import seeds
from vpntk_dist.engine.extractors import LAYER, POOLED
from vpntk_dist.engine.signals import Signal
from vpntk_dist.engine.views import one_sided, unit
from vpntk_dist.methods.images.rounds import appearance_rounds
from vpntk_dist.methods.vpntk.rounds import BANDS, reading
from vpntk_dist.privacy.calibration import SENSITIVITY
from vpntk_dist.release import older
from vpntk_dist.release.recipe import FIRST, SECOND, Recipe, Round, Setup, SignalSpec, Tap, ViewSpec
from vpntk_kernels import layer_statistics

_PATCH = 14
_BAND_EDGES = {"first": 2, "floor": 2e-6}
_PHOTOGRAPH = {"slope": -0.5, "axes": [0.0, -1.3, -1.9], "limit": 2.5, "usual": 1.4}


class Textures(Signal):
    """Each channel's mean and deviation in some layers of a transformer, projected at random to `width` numbers."""

    costly = True
    projection: Tensor

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        statistics = 2 * sum(shape[0] for shape in shapes)
        self.register_buffer("projection", seeds.uniform((statistics, spec.options["width"]), recipe.seed, spec.name))

    def forward(self, *layers: Tensor) -> Tensor:
        least = self.spec.options["least_variance"]
        statistics = []
        for layer in layers:
            rows = layer_statistics(layer, standardise=True, least_variance=least, backend=self.backend)
            means, deviations = rows.chunk(2, 1)
            statistics += [unit(means), unit(deviations - deviations.mean(1, keepdim=True))]
        return unit(torch.cat(statistics, 1) @ self.projection)


class Responses(Signal):
    """The same for a convolutional network, with no projection, and no deviations in the last layer."""

    costly = True

    def forward(self, *layers: Tensor) -> Tensor:
        *earlier, last = layers
        statistics = [layer_statistics(layer, backend=self.backend, **self.spec.options) for layer in earlier]
        return unit(torch.cat([*statistics, unit(last.float().mean((2, 3)))], 1))


def rounds(setup: Setup) -> list[Round]:
    adjacency = setup.guarantee.adjacency
    gain = SENSITIVITY[adjacency] / one_sided(adjacency)
    covariance = ViewSpec("covariance", "outer", 0.1, "features_centred", centre="features", by_class=False, gain=gain)
    ntk = ViewSpec("ntk", "ntk", 0.02, "features_centred", options={"widths": [64]})
    classifier = head_rounds(setup, 0.2, [Part(POOLED, ("features_centre", "features_offset"), covariance.name)])
    strands: tuple[Rounds, ...] = (
        [_first_round(setup)],
        [*_centred_mean("features", POOLED, 0.1), [covariance, ntk], *classifier],
        _centred_mean("textures", "textures", 0.16),
        _centred_mean(WAVELETS, WAVELETS, 0.03),
        appearance_rounds(setup, 0.23),
    )
    return [[part for strand in round for part in strand] for round in zip_longest(*strands, fillvalue=())]


def _first_round(setup: Setup) -> list[ViewSpec | SignalSpec]:
    def layers(role: str, *depths: float) -> tuple[str, ...]:
        last = reading(role, setup.extractors[role], setup.size, is_last=False).depth
        return tuple(Tap(role, f"{LAYER}{number}").signal for number in sorted({round(own * last) for own in depths}))

    options = {"least_variance": 1e-6}
    if SECOND in setup.extractors:
        textures = SignalSpec("textures", "responses", layers(SECOND, 1 / 4, 1 / 2, 3 / 4, 1), options)
    else:
        textures = SignalSpec("textures", "textures", layers(FIRST, 1 / 6, 1 / 3, 1 / 2), {"width": 384, **options})
    side = min(setup.size, older.MOST_SIDE)
    grid = older.sides("vpntk", setup.size, setup.size)[1] // _PATCH
    return [
        SignalSpec(WAVELETS, WAVELETS),
        textures,
        SignalSpec("positions", "positions", layers(FIRST, 1 / 3, 2 / 3, 1), {"grid": grid}),
        SignalSpec(BANDS, BANDS, options={"bands": {"side": side, **_BAND_EDGES}, **_PHOTOGRAPH}),
        ViewSpec("positions", "mean", 0.08, "positions"),
        ViewSpec(BANDS, "mean", 0.02, BANDS, radius=1, by_class=False),
    ]


def _centred_mean(view: str, signal: str, share: float) -> Rounds:
    means = [f"{view}_centre", f"{view}_offset"]
    shifted = SignalSpec(f"{view}_shifted", "centred", (signal,), {"means": means[:1], "leading": None})
    centred = SignalSpec(f"{view}_centred", "centred", (signal,), {"means": means, "leading": None})
    return [
        [ViewSpec(means[0], "mean", 0.01, signal, by_class=False)],
        [shifted, ViewSpec(means[1], "mean", 0.01, shifted.name, by_class=False)],
        [centred, ViewSpec(view, "mean", share, centred.name)],
    ]
