"""The fastest way to take a step on this device.

On a GPU the kernels are tuned for the step's shapes. A small step is then bound by launches, so on one GPU it is
recorded once as a CUDA graph, and replayed.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from vpntk_dist.common.monitor import is_profiling
from vpntk_dist.engine.fitting.ddp_engine import DdpEngine
from vpntk_dist.engine.fitting.training import Step, Trainer
from vpntk_kernels import tuning

logger = logging.getLogger("vpntk")
T = TypeVar("T")
#: PyTorch raises a plain RuntimeError for both, so only its words tell them from a real fault.
_WAITS = "synchronizing CUDA operation"
_NO_FIXED_ORDER = "does not have a deterministic implementation"


def fastest_step(trainer: Trainer) -> Step:
    if trainer.ranks.device.type != "cuda":
        return trainer.step
    engine = trainer.engine
    is_whole = not trainer.ranks.has_group and len(trainer.pieces) == 1
    if trainer.prompt.recordable and is_whole and isinstance(engine, DdpEngine):
        return _recorded(trainer, engine)
    is_tuned = False

    def step(number: int) -> Tensor:
        nonlocal is_tuned
        if is_tuned:
            return trainer.step(number)
        is_tuned = True
        with tuning():
            return trainer.step(number)

    return step


def _recorded(trainer: Trainer, engine: DdpEngine) -> Step:
    """No step is taken in preparation, so the result is that of `trainer.step`."""
    rows = trainer.pieces[0]
    noise = trainer.noise(rows, 0).clone()

    def gradients() -> Tensor:
        engine.optimizer.zero_grad()  # A replay skips this, and overwrites the gradients in place.
        return trainer.accumulate(lambda _: noise)

    replay = as_graph(gradients, trainer.ranks.device)

    def step(number: int) -> Tensor:
        noise.copy_(trainer.noise(rows, number))
        loss = replay().clone()
        engine.optimizer.param_groups[0]["lr"] = trainer.learning_rate(number)
        engine.optimizer.step()
        return loss

    return step


def as_graph(work: Callable[[], T], device: torch.device, *, repeatable: bool = False) -> Callable[[], T]:
    """A function that does `work`: on a GPU by replaying a CUDA graph, unless the work waits for the device.

    On a GPU `work` runs twice at once, to tune and warm up. A replay runs no Python. It reads the tensors that `work`
    read, and overwrites those that it gave. With `repeatable`, convolutions and attention add in a fixed order.
    """
    if device.type != "cuda":
        return work
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with tuning():
            work = _warmed_up(work, repeatable)
        waits = _waits_for_device(work)
    torch.cuda.current_stream().wait_stream(side)
    if waits:
        logger.info("A step waits for the GPU, so it is not recorded as a CUDA graph.")
    if waits or is_profiling():
        return work
    gc.collect()  # An old graph that was collected during the recording would spoil it.
    graph = torch.cuda.CUDAGraph()
    # Under torchrun, NCCL's own threads may call CUDA meanwhile, which would otherwise spoil the recording.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = work()

    def replay() -> T:
        graph.replay()
        return result

    return replay


def _warmed_up(work: Callable[[], T], repeatable: bool) -> Callable[[], T]:
    """Run the work once, and give it in the form that ran."""
    if repeatable:
        ordered = _fixed_order()(work)
        try:
            ordered()
            return ordered
        except RuntimeError as error:
            if _NO_FIXED_ORDER not in str(error):
                raise
            logger.info("A layer of this extractor adds in no fixed order on a GPU, so a seed's samples will vary.")
    work()
    return work


@contextmanager
def _fixed_order() -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    with ExitStack() as stack:
        was_on = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=warn_only)
        stack.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
        torch.use_deterministic_algorithms(True)
        settings.fill_uninitialized_memory = False  # Or every new tensor would be written twice.
        yield


def _waits_for_device(work: Callable[[], object]) -> bool:
    """The kernels' twins do, and so does loss scaling. Trying to record either would be an error."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if _WAITS not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False
