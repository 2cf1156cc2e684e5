"""Tuning: for a call's shapes, the fastest way that agrees with the twin and keeps the norm bound."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vpntk_kernels import tiles
from vpntk_kernels.backend import logger, uses_triton
from vpntk_kernels.dispatch import CHOSEN, Call, Choice, watching
from vpntk_kernels.trials import cache
from vpntk_kernels.trials.trial import TOLERANCE, Trial

#: A challenger must take less than this share of the best time, so that noise does not decide.
MARGIN = 0.97
# Each shape is compiled apart, and PyTorch would stop at eight for a function.
_SHAPES = 256


@contextmanager
def tuning(*, cpu: bool = False) -> Iterator[dict[str, str]]:
    """Tune each call with `backend="auto"` that is made inside, and yield a dict that gains each one's choice.

    The trials use made-up rows of the call's shapes. A choice holds for the rest of the process, and is cached on disk
    for the next. Outside, nothing is timed, and a call that was never tuned gets the shipped tiles. With `cpu`, the
    twin is timed against its compiled form on a CPU too.
    """
    choices: dict[str, str] = {}

    def tune(call: Call, backend: str, device: torch.device) -> None:
        if backend != "auto" or not (uses_triton(backend, device) or (cpu and device.type == "cpu")):
            return
        if (call, device) not in CHOSEN:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return
            CHOSEN[call, device] = fastest(call, device)
        choices[str(call)] = str(CHOSEN[call, device])

    with watching(tune):
        yield choices


def fastest(call: Call, device: torch.device) -> Choice:
    """The cached choice if it still works, or else a new one. Whatever fails on the way, the shipped one remains."""
    shipped = Choice("triton" if uses_triton("auto", device) else "torch")
    try:
        with torch._dynamo.config.patch(recompile_limit=_SHAPES):
            return _search(Trial(call, device), shipped)
    except Exception as error:
        logger.warning("Could not tune %s, so it runs as shipped: %r", call, error)
        return shipped


def _search(trial: Trial, shipped: Choice) -> Choice:
    call, expected = trial.call, trial.results(Choice("torch"))

    def works(choice: Choice) -> bool:
        try:
            return trial.error(choice, expected) <= TOLERANCE[call.dtype] and trial.largest_norm(choice) <= 1
        except Exception as error:  # A tile may not fit the GPU, and a compiler may be missing.
            logger.debug("%s cannot run as %s: %r", call, choice, error)
            return False

    cached = cache.read(call, trial.device)
    if cached is not None and works(cached):
        logger.info("%s runs as %s", call, cached)
        return cached
    logger.info("Tuning %s, once for this device", call)
    best, least = shipped, math.inf

    def challenge(choice: Choice) -> None:
        nonlocal best, least
        if works(choice) and (seconds := trial.seconds(choice)) < MARGIN * least:
            best, least = choice, seconds

    challenge(shipped)  # This also enters in its tiling the kinds of work that the call has.
    for kind, usual in list(shipped.tiling.items()):
        for tile in tiles.ALTERNATIVES[kind.split()[0]]:
            if tile != usual:
                challenge(Choice("triton", best.tiling | {kind: tile}))
    challenge(Choice("compiled"))
    if least == math.inf:
        raise ArithmeticError("no way to run it agrees with the twin")
    cache.write(call, trial.device, best)
    logger.info("%s runs as %s", call, best)
    return best
