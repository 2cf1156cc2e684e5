"""`doctor`: every check of this machine, on made-up data. Each rank checks its own device."""

import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from vpntk_dist.commands import command
from vpntk_dist.commands.checks.doctor_presets import check_preset
from vpntk_dist.commands.checks.made_up import on_made_up_images
from vpntk_dist.commands.checks.settings import DoctorResult, DoctorSettings
from vpntk_dist.common.machine import cores_per_rank, device_name, free_shared_memory, versions
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.precision import NAMES, accurate_extractor, require_sound
from vpntk_dist.engine.preflight import require_workers
from vpntk_dist.engine.presets import NO_EXTRACTOR, load_preset
from vpntk_dist.engine.weights import find_weights, is_downloaded, save_random_extractor
from vpntk_kernels import Verdict, compare
from vpntk_kernels.backend import triton_obstacle

logger = logging.getLogger("vpntk")
_SIDE = 112


@command(DoctorSettings)
def doctor(settings: DoctorSettings) -> DoctorResult:
    """Compare each kernel with its twin, try the workers, the ranks and the extractors, and run every preset small.

    It reads no private data, and downloads nothing but an extractor that is named.
    """
    ranks, start = Ranks.join(), time.monotonic()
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
                run = partial(check_preset, preset, small, compute, Path(scratch) / preset)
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
    names = {load_preset(preset).extractor for preset in PRESETS.names()}
    return sorted(name for name in names if name and is_downloaded(name))


def _extractor(name: str, compute: Compute) -> str:
    extractor = accurate_extractor(find_weights(name), _SIDE, [POOLED], compute)
    require_sound(extractor, [POOLED])
    return f"repeats, and runs in {NAMES[extractor.dtype]}"
