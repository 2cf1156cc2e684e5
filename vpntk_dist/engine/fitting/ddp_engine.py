"""What carries a prompt's gradients across ranks and applies them. This is DDP's; DeepSpeed's has its own module."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors, under
from vpntk_dist.engine.prompts import Settings

ADAM_BETAS = (0.9, 0.99)
ADAM_EPS = 1e-12
MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine(Protocol):
    """Gradients are summed over a step's micro-batches, and averaged over ranks."""

    def micro_batch(self, last: bool) -> AbstractContextManager[object]:
        """Surrounds one `forward` and its `backward`."""

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor: ...

    def backward(self, loss: Tensor) -> None: ...

    def step(self, lr: float) -> None: ...

    def state(self) -> Tensors:
        """Whole fp32 tensors on every rank: `weight.NAME`, and for Adam `exp_avg.NAME` and `exp_avg_sq.NAME`."""

    def restore(self, state: Tensors, steps: int) -> None:
        """Go on from any engine's `state` after that many steps. Without moments, Adam starts afresh."""


def make_optimizer(prompt: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(prompt.parameters(), settings.lr)
    return torch.optim.Adam(prompt.parameters(), settings.lr, ADAM_BETAS, ADAM_EPS, fused=True)


class DdpEngine:
    def __init__(self, prompt: nn.Module, settings: Settings, ranks: Ranks) -> None:
        self.prompt = prompt
        self.optimizer = make_optimizer(prompt, settings)
        self.ddp = None
        if ranks.has_group:
            with warnings.catch_warnings():  # Its successor does not exist in torch 2.11.
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
                self.ddp = nn.parallel.DistributedDataParallel(prompt, broadcast_buffers=False)

    def micro_batch(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last or self.ddp is None else self.ddp.no_sync()

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        return (self.ddp or self.prompt)(labels, noise)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> Tensors:
        state: Tensors = {}
        for name, weight in self.prompt.named_parameters():
            moments = self.optimizer.state.get(weight, {})
            state |= {f"weight.{name}": weight, **{f"{key}.{name}": moments[key] for key in MOMENTS if key in moments}}
        return state

    def restore(self, state: Tensors, steps: int) -> None:
        self.prompt.load_state_dict(under("weight", state), strict=False)
        saved = self.optimizer.state_dict()
        for index, (name, _) in enumerate(self.prompt.named_parameters()):
            if moments := {key: state[f"{key}.{name}"] for key in MOMENTS if f"{key}.{name}" in state}:
                saved["state"][index] = {"step": torch.tensor(float(steps)), **moments}
        self.optimizer.load_state_dict(saved)
