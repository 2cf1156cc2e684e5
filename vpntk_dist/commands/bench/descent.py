"""The descent of `vpntk` beside its limit: the extractors' bare forward and backward passes on the same batch."""

from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from vpntk_dist.commands.bench.presets import QUICK_SIZE, stand_ins
from vpntk_dist.commands.dry_run import timed
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.fitting.graphed import as_graph
from vpntk_dist.engine.releasing.presets import make_recipe
from vpntk_dist.engine.signals import taps
from vpntk_dist.methods.vpntk.canvas import Canvas
from vpntk_dist.methods.vpntk.descent import Octave, judging
from vpntk_dist.methods.vpntk.goal import home_of, matched_views
from vpntk_dist.methods.vpntk.loss import Pass, Site, fastest_attention, passes
from vpntk_dist.methods.vpntk.pixels import Pixels, block_rows
from vpntk_dist.methods.vpntk.rounds import VPNTK
from vpntk_dist.methods.vpntk.signals import Bands
from vpntk_dist.methods.vpntk.tuning import BAND_EDGES, Tuning
from vpntk_dist.release.recipe import FIRST

SIZES = (32, 256)
_CLASSES = 2
_ROUNDS = 3


def descent_rows(device: torch.device, quick: bool, folder: Path) -> list[Json]:
    """For each size, a step of its last octave on a block as users get it. The two take turns, after a warm-up."""
    extractors = stand_ins(VPNTK, quick, folder)
    first = extractors.pop(FIRST)
    rows = []
    for size in (QUICK_SIZE,) if quick else SIZES:
        recipe, weights = make_recipe("vpntk", size, first, 0, classes=_CLASSES, **extractors)
        feature_map = FeatureMap(recipe, _CLASSES, Compute(device, training=True, rough=True), weights)
        count = _CLASSES if quick else block_rows(device, size)
        works = _steps_and_limit(feature_map, count)
        rounds = [[timed(work) for work in works] for _ in range(1 + _ROUNDS)]
        ours, limit = (1000 * median(times[1:]) / Tuning.period for times in zip(*rounds, strict=True))
        rows.append({"size": size, "images": count, "step_ms": ours, "limit_ms": limit, "ratio": ours / limit})
    return rows


def _steps_and_limit(feature_map: FeatureMap, count: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Each does as many steps as it takes for every pass to have its turn."""
    device = feature_map.compute.device
    size = feature_map.recipe.size
    tuning = Tuning()
    site = Site(feature_map, torch.ones(_CLASSES, 1, device=device), {}, {})
    for spec in matched_views(feature_map):
        site.goals[spec.name] = torch.zeros(_CLASSES, feature_map.views[spec.name].dim, device=device)
        if home := home_of(feature_map, spec, site.goals[spec.name], tuning.closeness * site.shares[:, 0]):
            site.homes[spec.name] = home
    canvas = Canvas(Bands(size, **BAND_EDGES).to(device), count, 3, tuning)
    canvas.load(torch.rand_like(canvas.pixels), torch.ones(count, 3, canvas.bands, device=device))
    octave = Octave(canvas, judging(passes([site], Pixels.defaults.surrogate), size, is_last=True), tuning)
    labels = torch.arange(count, device=device) % _CLASSES
    rates = torch.full_like(canvas.rates, tuning.rate)
    bare = []
    for own in octave.passes:
        bare += [as_graph(_bare(own, count), device)] * (tuning.period // octave.period(own))
    return lambda: list(octave.descend(labels, rates, tuning.period)), lambda: [work() for work in bare]


def _bare(own: Pass, count: int) -> Callable[[], object]:
    """The extractor alone, on an input that already has its side, its precision and its layout."""
    feature_map = own.sites[0].feature_map
    extractor = feature_map.extractor_of(own.role)
    names = {tap.output for tap in taps([view.signal for view in own.views], feature_map.recipe.signals)}
    x = torch.randn(count, 3, own.side, own.side, device=feature_map.compute.device, dtype=extractor.dtype)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()

    def work() -> object:
        with fastest_attention(x.device):
            pooled, maps = extractor.run(x, *extractor.wanted(names))
        outputs = maps if pooled is None else [*maps, pooled]
        return torch.autograd.grad(outputs, x, [output.detach() for output in outputs])

    return work
