"""`doctor`: every check of this machine, on made-up data. Each rank checks its own device."""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vpntk_dist.commands import command
from vpntk_dist.commands.checks.made_up import on_made_up_images
from vpntk_dist.commands.checks.settings import DoctorResult, DoctorSettings
from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.fit import fit
from vpntk_dist.commands.sample import least_effort, sample
from vpntk_dist.common.machine import cores_per_rank, device_name, free_shared_memory, versions
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import open_feature_map
from vpntk_dist.engine.precision import NAMES, TOLERANCE, accurate_extractor, largest_error, require_sound
from vpntk_dist.engine.releasing.preflight import require_workers
from vpntk_dist.engine.releasing.presets import NO_EXTRACTOR, load_preset
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import exact_rounds
from vpntk_dist.engine.weights import find_weights, is_downloaded, save_random_extractor
from vpntk_dist.release.release import Release
from vpntk_kernels import Verdict, compare, uses_triton
from vpntk_kernels.backend import triton_obstacle
from vpntk_shards import open_shards, write_shards

logger = logging.getLogger("vpntk")
#: The side at which extractors are checked.
_SIDE = 112
#: The made-up set on which each preset runs.
_CLASSES = ("red", "green")
_IMAGES = 16
_SIZE = 8


@command(DoctorSettings)
def doctor(settings: DoctorSettings) -> DoctorResult:
    """Compare each kernel with its twin, try the workers, the ranks and the extractors, and run every preset small.

    It reads no private data, and downloads nothing but an extractor that is named.
    """
    ranks = Ranks.join()
    start = time.monotonic()
    compute = Compute(ranks.device, settings.backend, settings.precision)
    named = [] if settings.extractor in (None, NO_EXTRACTOR) else [str(settings.extractor)]
    ranks.each(lambda: [find_weights(name) for name in named])  # A wrong name is the user's fault, not the machine's.
    verdicts = [_verdict("collective", partial(_collective, ranks))]
    logger.info("Checking the kernels")
    verdicts += [v._replace(name=f"kernel {v.name}") for v in compare(ranks.device, backend=settings.backend)]
    if ranks.device.type == "cuda" and (obstacle := triton_obstacle(ranks.device)):
        verdicts.append(Verdict("triton", True, f"not used, so the slower twins run: {obstacle}"))
    verdicts.append(_verdict("shared memory", partial(_shared_memory, ranks.device)))
    with tempfile.TemporaryDirectory() as scratch:
        small = save_random_extractor(Path(scratch) / "extractor", "test_resnet")
        logger.info("Checking the extractors")
        for name in named or _downloaded() or [small]:
            label = "untrained" if name == small else name
            verdicts.append(_verdict(f"extractor {label}", partial(_extractor, name, compute)))
        for preset in PRESETS.names():
            logger.info("Checking --preset %s", preset)
            with on_made_up_images():
                run = partial(_preset, preset, small, compute, Path(scratch) / preset)
                verdicts.append(_verdict(f"preset {preset}", run))
    rows = _merged(ranks.gather(verdicts))
    return DoctorResult(
        devices=ranks.gather(device_name(ranks.device)),
        versions=versions(),
        checks=rows,
        seconds=time.monotonic() - start,
        passed=all(row["verdict"] == "ok" for row in rows),
    )


def _verdict(name: str, check: Callable[[], str]) -> Verdict:
    try:
        return Verdict(name, True, check())
    except Exception as error:  # Whatever goes wrong is a finding, and the other checks still run.
        return Verdict(name, False, " ".join(f"{type(error).__name__}: {error}".split()))


def _merged(by_rank: list[list[Verdict]]) -> list[dict[str, str]]:
    """One row a check: the first rank's that failed it, or else the first that ran it."""
    rows: dict[str, dict[str, str]] = {}
    for rank, verdicts in enumerate(by_rank):
        for name, ok, detail in verdicts:
            if name not in rows or (rows[name]["verdict"] == "ok" and not ok):
                where = f"rank {rank}: " if len(by_rank) > 1 and not ok else ""
                rows[name] = {"verdict": "ok" if ok else "FAILED", "check": name, "detail": where + detail}
    return list(rows.values())


def _collective(ranks: Ranks) -> str:
    """The private pass's all-reduce: megabytes of float64 on the device, in values that fp32 could not hold."""
    values = torch.arange(2**19, dtype=torch.float64, device=ranks.device) + 2.0**40
    total = ranks.sum(values * (ranks.rank + 1))
    if not torch.equal(total, values * (ranks.size * (ranks.size + 1) // 2)):
        raise ArithmeticError("the sum over ranks is wrong")
    if not ranks.has_group:
        return "no process group; use torchrun to check one"
    return f"a sum over {ranks.size} ranks is exact, through {'NCCL' if ranks.device.type == 'cuda' else 'gloo'}"


def _shared_memory(device: torch.device) -> str:
    require_workers(device)
    return f"decoding workers run; {cores_per_rank()} cores, {free_shared_memory() / 2**20:,.0f} MiB free in /dev/shm"


def _downloaded() -> list[str]:
    names = {name for preset in PRESETS.names() for name in load_preset(preset).extractors.values()}
    return sorted(filter(is_downloaded, names))


def _extractor(name: str, compute: Compute) -> str:
    extractor = accurate_extractor(find_weights(name), _SIDE, [POOLED], compute)
    require_sound(extractor, [POOLED])
    return f"repeats, and runs in {NAMES[extractor.dtype]}"


def _preset(preset: str, extractor: str, compute: Compute, folder: Path) -> str:
    """Raise if a step fails, or if the private sums on the device are not those of the twins on a CPU in fp32."""
    shards, release, model = (folder / name for name in ("shards", "release", "model"))
    shards.mkdir(parents=True)
    rng = np.random.default_rng(0)
    labels = np.arange(_IMAGES) % len(_CLASSES)
    pixels = rng.integers(0, 128, (_IMAGES, _SIZE, _SIZE, 3)) + 120 * np.eye(3)[labels][:, None, None]
    write_shards(zip(pixels.astype(np.uint8), labels.tolist(), strict=True), shards, _CLASSES)
    backend = "triton" if uses_triton(compute.backend, compute.device) else "torch"  # "auto" would take time to tune.
    common: dict[str, Any] = {"backend": backend, "precision": compute.precision, "batch_size": _IMAGES}
    common |= dict.fromkeys(load_preset(preset).extractors, extractor)
    made = embed(shards, release, epsilon=100, preset=preset, size=_SIZE, workers=0, **common)
    if made.private["unreadable"]:
        raise ArithmeticError("some images gave features that are not finite")
    loss = fit(release, model, steps=2, bank=4, **common).loss
    if loss is not None and not math.isfinite(loss):
        raise ArithmeticError("the loss is not finite")
    effort = least_effort(load_preset(preset).prompt)
    sample(model, folder / "synthetic", count=4, effort=effort, backend=backend, precision=compute.precision)
    if compute.device.type == "cpu" and backend == "torch" and compute.dtype == torch.float32:
        return "embed, fit and sample ran"

    def sums(compute: Compute) -> dict[str, torch.Tensor]:
        feature_map = open_feature_map(Release.load(release), compute, extractor)
        found = exact_rounds(Reader(open_shards(shards), feature_map, _IMAGES, 0), "image", Ranks(0, 1, compute.device))
        return {"all": torch.cat([view.flatten() for view in found.values()])[None]}

    error = largest_error(sums(compute), sums(Compute(torch.device("cpu"), "torch", "fp32")))
    if not error <= 2 * TOLERANCE:
        raise ArithmeticError(f"the private sums are off by {error:.0%} from those on a CPU")
    return f"embed, fit and sample ran; the sums are {error:.0e} from those on a CPU"
