"""A small training step is bound by kernel launches. On one GPU it is recorded once as a CUDA graph, and replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from vpntk_dist.synthesis.engine import DdpEngine
from vpntk_dist.synthesis.training import Trainer


def fastest_step(trainer: Trainer) -> Callable[[int], Tensor]:
    engine = trainer.engine
    # The kernels' twins read labels on the host, which a graph cannot record.
    recordable = trainer.prompt.recordable and trainer.feature_map.compute.backend != "torch"
    alone = trainer.ranks.size == 1 and trainer.ranks.device.type == "cuda" and len(trainer.pieces) == 1
    if not (recordable and alone and isinstance(engine, DdpEngine)):
        return trainer.step

    rows = trainer.pieces[0]
    noise = trainer.noise(rows, 0).clone()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # Compiles the kernels. No step is taken, so the result is that of `trainer.step`.
        trainer.accumulate(lambda _: noise)
    torch.cuda.current_stream().wait_stream(side)
    engine.optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = trainer.accumulate(lambda _: noise)

    def step(number: int) -> Tensor:
        noise.copy_(trainer.noise(rows, number))
        graph.replay()  # Overwrites the gradients in place, so they are never cleared.
        engine.optimizer.param_groups[0]["lr"] = trainer.learning_rate(number)
        engine.optimizer.step()
        return loss.clone()

    return step
