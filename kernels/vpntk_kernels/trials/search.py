"""Tuning: for a call's shapes, the fastest way that agrees with the twin and keeps the norm bound.

Choices are cached on disk, in a small JSON file for each call, device and version of the code. Losing one costs time.
"""

import functools
import hashlib
import json
import math
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock

from vpntk_kernels.backend import logger, uses_triton
from vpntk_kernels.dispatch import CHOSEN, Call, Choice, watching
from vpntk_kernels.tiles import ALTERNATIVES, SHIPPED, Tile
from vpntk_kernels.trials.trial import TOLERANCE, Trial

#: A challenger must take less than this share of the best time, so that noise does not decide.
MARGIN = 0.97
#: A smaller call takes a GPU about as long as its launches do, so no choice of tiles would repay the search.
LEAST_FLOP = 2**36
# Each shape is compiled apart, and PyTorch would stop at eight for a function.
_SHAPES = 256


@contextmanager
def tuning(*, cpu: bool = False) -> Iterator[dict[str, str]]:
    """Tune each large call with `backend="auto"` that is made inside, and yield a dict that gains each one's choice.

    The trials use made-up rows of the call's shapes. A choice holds for the rest of the process, and is cached on disk
    for the next. Outside, nothing is timed, and a call that was never tuned gets the shipped tiles. With `cpu`, the
    twin is timed against its compiled form on a CPU too, for calls of any size.
    """
    choices: dict[str, str] = {}

    def tune(call: Call, backend: str, device: torch.device) -> None:
        worth_it = call.flop >= LEAST_FLOP if uses_triton(backend, device) else cpu and device.type == "cpu"
        if backend != "auto" or not worth_it:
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
        with _one_at_a_time(call, device), torch._dynamo.config.patch(recompile_limit=_SHAPES):
            return _search(Trial(call, device), shipped)
    except Exception as error:
        logger.warning("Could not tune %s, so it runs as shipped: %r", call, error)
        return shipped


@contextmanager
def _one_at_a_time(call: Call, device: torch.device) -> Iterator[None]:
    """Of the ranks that share a cache folder, the first searches. The others wait, and then find its choice."""
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(FileLock(_path(call, device).with_suffix(".lock")))
        yield


def _search(trial: Trial, shipped: Choice) -> Choice:
    call = trial.call
    expected = trial.results(Choice("torch"))

    def works(choice: Choice) -> bool:
        try:
            return trial.error(choice, expected) <= TOLERANCE[call.dtype] and trial.largest_norm(choice) <= 1
        except Exception as error:  # A tile may not fit the GPU, and a compiler may be missing.
            logger.debug("%s cannot run as %s: %r", call, choice, error)
            return False

    cached = _cached(call, trial.device)
    if cached is not None and works(cached):
        logger.info("%s runs as %s", call, cached)
        return cached
    logger.info("Tuning %s, once for this device", call)
    best = shipped
    least = math.inf

    def challenge(choice: Choice) -> None:
        nonlocal best, least
        if works(choice) and (seconds := trial.seconds(choice)) < MARGIN * least:
            best = choice
            least = seconds

    challenge(shipped)  # This also enters in its tiling the kinds of work that the call has.
    for kind, usual in list(shipped.tiling.items()):
        for tile in ALTERNATIVES[kind.split()[0]]:
            if tile != usual:
                challenge(Choice("triton", best.tiling | {kind: tile}))
    challenge(Choice("compiled"))
    if least == math.inf:
        raise ArithmeticError("no way to run it agrees with the twin")
    _remember(call, trial.device, best)
    logger.info("%s runs as %s", call, best)
    return best


def _cached(call: Call, device: torch.device) -> Choice | None:
    """None for a file that is missing, damaged or half written, or that names what tuning would never choose."""
    try:
        saved = json.loads(_path(call, device).read_text())
        choice = Choice(saved["way"], {kind: Tile(*tile) for kind, tile in saved["tiling"].items()})
        known = all(tile in (*SHIPPED, *ALTERNATIVES[kind.split()[0]]) for kind, tile in choice.tiling.items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return choice if known and choice.way in ("triton", "torch", "compiled") else None


def _remember(call: Call, device: torch.device, choice: Choice) -> None:
    path = _path(call, device)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"call": str(call), "way": choice.way, "tiling": choice.tiling}))


def _path(call: Call, device: torch.device) -> Path:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device), version("triton")
    else:
        hardware = platform.machine(), f"{torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"
    key = repr((call, hardware, torch.__version__, _sources()))
    return platformdirs.user_cache_path("vpntk") / "tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@functools.cache
def _sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
