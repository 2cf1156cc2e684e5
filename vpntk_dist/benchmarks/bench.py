"""`bench`: the kernels, the private pass and a step of `fit`, each beside its peers, and every preset."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import profile as profiling
from torch.profiler import record_function

from vpntk_dist.api import command
from vpntk_dist.api.bench import BenchResult, BenchSettings
from vpntk_dist.benchmarks.fitting import fit_steps
from vpntk_dist.benchmarks.kernel import kernel_rows
from vpntk_dist.benchmarks.plot import save_plot
from vpntk_dist.benchmarks.presets import preset_rows
from vpntk_dist.benchmarks.private_pass import made_up_shards, pass_rates
from vpntk_dist.benchmarks.timing import rate
from vpntk_dist.benchmarks.utility import utility
from vpntk_dist.common.machine import device_name
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, write_json
from vpntk_dist.embedding.embed import compile_extractor
from vpntk_dist.embedding.extractors import POOLED
from vpntk_dist.embedding.feature_map import Compute, FeatureMap
from vpntk_dist.embedding.presets import make_recipe
from vpntk_dist.embedding.reader import Reader
from vpntk_dist.embedding.weights import save_random_extractor
from vpntk_kernels import tuning
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")
#: Made-up images for each rank.
_IMAGES = {"cuda": 32_768, "cpu": 256}


@command(BenchSettings)
def bench(settings: BenchSettings) -> BenchResult:
    """Measure rates with random weights and no download. Only made-up images are ever released.

    Under torchrun the ranks share the private pass, and rank 0 runs the rest. Earlier figures in `out` are replaced.
    """
    if settings.suite == "utility":
        return BenchResult(utility=utility(settings))
    ranks, out, shards, only, quick = Ranks.join(), Path(settings.out), settings.shards, settings.only, settings.quick
    given = None if shards is None else ranks.each(lambda: open_shards(shards))
    ranks.main(lambda: out.mkdir(parents=True, exist_ok=True))
    traced: dict[str, Callable[[], object]] = {}
    result: Json = {"device": device_name(ranks.device), "ranks": ranks.size, "torch": str(torch.__version__)}
    if "kernel" in only:
        logger.info("Timing the kernels")
        result["kernel"] = ranks.main(lambda: kernel_rows(ranks.device, quick))
    with tempfile.TemporaryDirectory() as scratch, tuning() as choices:
        extractor = save_random_extractor(Path(scratch) / "extractor", "test_resnet" if quick else "resnet18")
        recipe, weights = make_recipe("paper", 32 if quick else 256, extractor, 0)
        feature_map = FeatureMap(recipe, len(given.manifest.classes) if given else 2, Compute(ranks.device), weights)
        if "private-pass" in only:
            logger.info("Timing the private pass")
            count = (16 if quick else _IMAGES[ranks.device.type]) * ranks.size
            # Every rank makes the same shards for itself, so that nodes need no folder in common.
            source = given or open_shards(made_up_shards(Path(scratch), count))
            assert weights is not None
            compile_extractor(feature_map, source.manifest.count // ranks.size)
            rates = pass_rates(source, feature_map, weights, ranks, rounds=1 if quick else 3)
            result["private_pass"] = {"images": source.manifest.count, "size": recipe.size, "images_per_s": rates}
            traced["private pass"] = lambda: _one_block(Reader(source, feature_map))
        if "fit" in only and ranks.is_main:
            logger.info("Timing fit")
            steps = fit_steps(feature_map, 8 if quick else None)
            rates = {name: rate(step, 1, ranks.device, 0.01 if quick else 2) for name, step in steps.items()}
            result["fit"] = {"steps_per_s": rates}
            traced["fit"] = lambda: [steps["vpntk"]() for _ in range(5)]
        if "presets" in only:
            result["presets"] = ranks.main(lambda: preset_rows(ranks.device, quick, Path(scratch) / "presets"))
        if settings.profile:
            result["trace"] = ranks.main(lambda: _trace(traced, out / "trace.json"))
    if choices:
        result["tuning"] = choices
    result["plot"] = str(out / "bench.png")
    ranks.main(lambda: save_plot(result, out / "bench.png"))
    ranks.main(lambda: write_json(out / "bench.json", "benchmark", result))
    return BenchResult(result)


def _one_block(reader: Reader) -> None:
    for _, batches in reader.read([0], [POOLED]):
        for batch in batches:
            reader.feature_map.sums(reader.feature_map.recipe.views, batch.signals, batch.labels, batch.usable.float())


def _trace(parts: dict[str, Callable[[], object]], path: Path) -> str:
    with profiling() as trace:
        for name, work in parts.items():
            with record_function(name):
                work()
    trace.export_chrome_trace(str(path))
    return str(path)
