"""`bench`: the kernels, the descent, the private pass and `fit`, each beside its peers; every preset; and scaling."""

import logging
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.autograd import DeviceType
from torch.profiler import profile as profiling
from torch.profiler import record_function

from vpntk_dist.commands import command
from vpntk_dist.commands.bench.descent import descent_rows
from vpntk_dist.commands.bench.fitting import fit_steps
from vpntk_dist.commands.bench.kernel import kernel_rows, rate, traced_kernels
from vpntk_dist.commands.bench.presets import preset_rows, traced_preset
from vpntk_dist.commands.bench.private_pass import made_up_shards, pass_rates
from vpntk_dist.commands.bench.scaling import scaling
from vpntk_dist.commands.bench.settings import BenchResult, BenchSettings
from vpntk_dist.commands.bench.utility import utility
from vpntk_dist.common.machine import device_name
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, write_json
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import Compute, FeatureMap
from vpntk_dist.engine.releasing.presets import make_recipe
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_kernels import tuning
from vpntk_shards import ShardSet, open_shards

logger = logging.getLogger("vpntk")
#: Made-up images for each rank.
_IMAGES = {"cuda": 16_384, "cpu": 256}
_QUICK_IMAGES = 16
_TRACED_STEPS = 5
#: For each part of a profile.
_LISTED_OPERATIONS = 8


@command(BenchSettings)
def bench(settings: BenchSettings) -> BenchResult:
    """Measure rates with random weights and no download. Only made-up images are ever released.

    Under torchrun the ranks share the private pass, and rank 0 runs the rest. Earlier figures in `out` are replaced.
    """
    if settings.suite == "utility":
        return BenchResult(utility=utility(settings))
    ranks = Ranks.join()
    out = Path(settings.out)
    quick = settings.quick
    given = ranks.each(lambda: None if settings.shards is None else open_shards(settings.shards))
    ranks.main(lambda: out.mkdir(parents=True, exist_ok=True))
    traced: dict[str, Callable[[], object]] = {}
    result: Json = {"device": device_name(ranks.device), "ranks": ranks.size, "torch": str(torch.__version__)}
    if {"ntk", "kernel"}.intersection(settings.only):
        logger.info("Timing the kernels")
        result["kernel"] = ranks.main(lambda: kernel_rows(ranks.device, quick, brief="kernel" not in settings.only))
    with tempfile.TemporaryDirectory() as folder, tuning() as choices:
        scratch = Path(folder)
        if "kernel" in settings.only and settings.profile and ranks.is_main:
            traced |= traced_kernels(ranks.device, quick)
        if "descent" in settings.only:
            logger.info("Timing the descent")
            result["descent"] = ranks.main(lambda: descent_rows(ranks.device, quick, scratch / "descent"))
        if {"private-pass", "fit"}.intersection(settings.only):
            result |= _paper_parts(settings, given, ranks, scratch, traced)
        if "presets" in settings.only:
            result["presets"] = ranks.main(lambda: preset_rows(ranks.device, quick, scratch / "presets"))
            if settings.profile and ranks.is_main:
                traced[f"--preset {settings.preset}"] = traced_preset(settings.preset, quick, scratch / "traced")
        if "scaling" in settings.only:
            logger.info("Timing --preset %s on one CPU rank and on two", settings.preset)
            result["scaling"] = ranks.main(lambda: scaling(settings, scratch / "scaling"))
        if settings.profile:
            result |= ranks.main(lambda: _profile(traced, out / "trace.json"))
    if choices:
        result["tuning"] = choices
    result["plot"] = str(out / "bench.png")
    ranks.main(lambda: save_plot(result, out / "bench.png"))
    ranks.main(lambda: write_json(out / "bench.json", "benchmark", result))
    return BenchResult(result)


def _paper_parts(
    settings: BenchSettings,
    given: ShardSet | None,
    ranks: Ranks,
    scratch: Path,
    traced: dict[str, Callable[[], object]],
) -> Json:
    """The private pass and a step of `fit`, as far as they are chosen. Each adds some of its work to `traced`."""
    quick = settings.quick
    extractor = save_random_extractor(scratch / "extractor", "test_resnet" if quick else "resnet18")
    recipe, weights = make_recipe("paper", 32 if quick else 256, extractor, 0)
    assert weights is not None
    feature_map = FeatureMap(recipe, len(given.manifest.classes) if given else 2, Compute(ranks.device), weights)
    result: Json = {}
    if "private-pass" in settings.only:
        logger.info("Timing the private pass")
        count = (_QUICK_IMAGES if quick else _IMAGES[ranks.device.type]) * ranks.size
        # Every rank makes the same shards for itself, so that nodes need no folder in common.
        source = given or open_shards(made_up_shards(scratch, count))
        rates = pass_rates(source, feature_map, weights, ranks, rounds=1 if quick else 3)
        result["private_pass"] = {"images": source.manifest.count, "size": recipe.size, "images_per_s": rates}
        traced["private pass"] = lambda: _one_block(Reader(source, feature_map))
    if "fit" in settings.only and ranks.is_main:
        logger.info("Timing fit")
        steps = fit_steps(feature_map, 8 if quick else None)
        rates = {name: rate(step, 1, 0.01 if quick else 2) for name, step in steps.items()}
        result["fit"] = {"steps_per_s": rates}
        traced["fit"] = lambda: [steps["vpntk"]() for _ in range(_TRACED_STEPS)]
    return result


def _one_block(reader: Reader) -> None:
    for _, batches in reader.read([0], [POOLED]):
        for batch in batches:
            reader.feature_map.sums(reader.feature_map.recipe.views, batch.signals, batch.labels, batch.usable.float())


def _profile(parts: dict[str, Callable[[], object]], path: Path) -> Json:
    """Write one trace of all parts, and list the costliest operations of each, without the time of those they call."""
    with profiling() as trace:
        for name, work in parts.items():
            with record_function(name):
                work()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
    trace.export_chrome_trace(str(path))
    events = trace.events()
    # By time, and not by nesting: on a GPU, a backward pass runs in a thread of its own.
    on_host = [event for event in events if event.device_type == DeviceType.CPU]
    spans = {event.name: event.time_range for event in on_host if event.name in parts}
    rows = []
    for part, span in spans.items():
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for event in on_host:
            if event.name != part and span.start <= event.time_range.start < span.end:
                times = {"cpu_ms": event.self_cpu_time_total / 1000, "gpu_ms": event.self_device_time_total / 1000}
                totals[event.name].update({"calls": 1, **times})
        costliest = sorted(totals, key=lambda name: (totals[name]["gpu_ms"], totals[name]["cpu_ms"]), reverse=True)
        rows += [{"part": part, "operation": name, **totals[name]} for name in costliest[:_LISTED_OPERATIONS]]
    return {"trace": str(path), "operations": rows}


def save_plot(result: Json, path: Path) -> None:
    """One panel for each piece of work, with our own bar in colour."""
    panels = {
        "{op}, {dtype}, n {n}, d {d}, {classes} classes: samples/s".format(**row): row["samples_per_s"]
        for row in result.get("kernel", [])
    }
    for row in result.get("descent", []):
        panels[f"descent at {row['size']} px: ms a step"] = {"vpntk": row["step_ms"], "limit": row["limit_ms"]}
    if "private_pass" in result:
        panels["private pass: images/s"] = result["private_pass"]["images_per_s"]
    if "fit" in result:
        panels["fit: steps/s"] = result["fit"]["steps_per_s"]
    for key, title in ("embed_images_per_s", "embed: images/s"), ("samples_per_s", "sample: samples/s"):
        if "presets" in result:
            panels[title] = {row["preset"]: row[key] for row in result["presets"]}
    if "scaling" in result:
        commands = result["scaling"]["commands"]
        panels["serial share: %"] = {row["command"]: 100 * row["serial_share"] for row in commands}
    rows = math.ceil(len(panels) / 2)
    figure = Figure((11, 0.5 + 2 * rows), layout="constrained")
    figure.suptitle(result["device"])
    for place, (title, rates) in enumerate(panels.items(), 1):
        known = {name: rate for name, rate in rates.items() if rate is not None}
        axes = figure.add_subplot(rows, 2, place)
        colours = ["#1f5fa8" if name in ("triton", "twin", "vpntk") else "#b5b5b5" for name in known]
        axes.bar_label(axes.barh(list(known), list(known.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)
