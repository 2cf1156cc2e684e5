"""The fastest way to take a step on this device.

On a GPU the kernels are tuned for the step's shapes. A small step is then bound by launches, so on one GPU it is
recorded once as a CUDA graph, and replayed.
"""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from vpntk_dist.common.monitor import is_profiling
from vpntk_dist.engine.fitting.ddp_engine import DdpEngine
from vpntk_dist.engine.fitting.training import Step, Trainer
from vpntk_kernels import tuning

logger = logging.getLogger("vpntk")


def fastest_step(trainer: Trainer) -> Step:
    if trainer.ranks.device.type != "cuda":
        return trainer.step
    engine = trainer.engine
    is_whole = not trainer.ranks.has_group and len(trainer.pieces) == 1
    if trainer.prompt.recordable and is_whole and isinstance(engine, DdpEngine) and not is_profiling():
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

    replay = as_graph(lambda: trainer.accumulate(lambda _: noise), engine.optimizer)
    if replay is None:
        return trainer.step

    def step(number: int) -> Tensor:
        noise.copy_(trainer.noise(rows, number))
        loss = replay()
        engine.optimizer.param_groups[0]["lr"] = trainer.learning_rate(number)
        engine.optimizer.step()
        return loss

    return step


def as_graph(backward: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> Callable[[], Tensor] | None:
    """Record a function that leaves gradients with the optimiser and gives the loss. None if it cannot be recorded.

    A replay reads the same tensors, and overwrites the gradients in place, so they must never be cleared.
    """
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with tuning():
            backward()
        waits = _waits_for_device(backward)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    if waits:
        logger.debug("A step waits for the device, so it is not recorded as a CUDA graph.")
        return None
    graph = torch.cuda.CUDAGraph()
    # Under torchrun, NCCL's own threads may call CUDA meanwhile, which would otherwise spoil the recording.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loss = backward()

    def replay() -> Tensor:
        graph.replay()
        return loss.clone()

    return replay


def _waits_for_device(work: Callable[[], object]) -> bool:
    """The kernels' twins do, and so does loss scaling. Trying to record either would be an error."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False
