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
from vpntk_dist.engine.precision import probe_images
from vpntk_dist.engine.releasing.presets import make_recipe
from vpntk_dist.engine.releasing.rounds import rehearse
from vpntk_dist.engine.signals import taps
from vpntk_dist.methods.vpntk.canvas import Canvas
from vpntk_dist.methods.vpntk.descent import Octave, judging
from vpntk_dist.methods.vpntk.goal import Estimate, read_means
from vpntk_dist.methods.vpntk.loss import Pass, Site, fastest_attention, passes
from vpntk_dist.methods.vpntk.pixels import block_rows
from vpntk_dist.methods.vpntk.rounds import VPNTK
from vpntk_dist.methods.vpntk.signals import Bands
from vpntk_dist.methods.vpntk.tuning import BAND_EDGES, Tuning
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import FIRST

SIZES = (32, 256)
_CLASSES = ("a", "b")
_ROUNDS = 3


def descent_rows(device: torch.device, quick: bool, folder: Path) -> list[Json]:
    """For each size, a step of its last octave on a block as users get it. The two take turns, after a warm-up."""
    extractors = stand_ins(VPNTK, quick, folder)
    first = extractors.pop(FIRST)
    rows = []
    for size in (QUICK_SIZE,) if quick else SIZES:
        recipe, weights = make_recipe("vpntk", size, first, 0, classes=len(_CLASSES), **extractors)
        feature_map = FeatureMap(recipe, len(_CLASSES), Compute(device, training=True, rough=True), weights)
        count = len(_CLASSES) if quick else block_rows(device, size)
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
    release = rehearse(feature_map, Guarantee(1), _CLASSES)
    estimates = read_means(release, feature_map, probe_images(size, device))
    estimates = {view: Estimate(*(part.to(device) for part in own)) for view, own in estimates.items()}
    counts = torch.ones(len(_CLASSES), device=device)
    site = Site(feature_map, estimates, counts, counts, tuning)
    canvas = Canvas(Bands(size, **BAND_EDGES).to(device), count, 3, tuning)
    canvas.load(torch.rand_like(canvas.pixels), torch.ones(count, 3, canvas.bands, device=device))
    octave = Octave(canvas, judging(passes([site]), size, is_last=True), tuning)
    labels = torch.arange(count, device=device) % len(_CLASSES)
    leanings = torch.randn(count, len(_CLASSES), device=device)
    rates = torch.full_like(canvas.rates, tuning.rate)
    bare = []
    for own in octave.passes:
        bare += [as_graph(_bare(own, count), device)] * (tuning.period // octave.period(own))
    return lambda: list(octave.descend(labels, leanings, rates, tuning.period)), lambda: [work() for work in bare]


def _bare(own: Pass, count: int) -> Callable[[], object]:
    """The extractor alone, on an input that already has its side, its precision and its layout."""
    feature_map = own.feature_map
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
