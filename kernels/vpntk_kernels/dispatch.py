"""Which way a call runs: by the Triton kernels with some tiles, by the twin, or by the twin's closed form, compiled.

The choice is looked up by what is public about the call. It never depends on a value in a tensor.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vpntk_kernels import tiles
from vpntk_kernels.backend import unit_stride, uses_triton
from vpntk_kernels.rounding import true_fp32

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Call:
    """An operation and its shapes."""

    op: str  # "ntk", "mean", "moments", "outer" or "residual"
    dtype: torch.dtype
    n: int
    d: int
    classes: int
    backward: bool = False
    widths: tuple[int, ...] = ()  # of every layer of the network, the output layer included
    layer_norm: bool = False
    surrogate: float = 0.0

    @classmethod
    def of(cls, op: str, x: Tensor, classes: int, **network: Any) -> "Call":
        return cls(op, x.dtype, len(x), x.shape[1], classes, x.requires_grad and torch.is_grad_enabled(), **network)

    @property
    def flop(self) -> int:
        """Roughly, the arithmetic of its products."""
        if self.op == "ntk":
            forward = 4 * sum(inputs * outputs for inputs, outputs in itertools.pairwise((self.d, *self.widths)))
        else:
            forward = self.d * {"mean": 4, "moments": 8, "outer": self.d, "residual": 4 * self.classes}[self.op]
        return self.n * forward * (3 if self.backward else 1)

    def __str__(self) -> str:
        network = "-".join(map(str, self.widths)), "LayerNorm" * self.layer_norm
        passes = "backward" * self.backward, f"surrogate {self.surrogate:g}" * bool(self.surrogate)
        shapes = f"{DTYPE_NAMES[self.dtype]} {self.n}×{self.d} into {self.classes}"
        return " ".join(filter(None, [self.op, *network, shapes, *passes]))


@dataclass(frozen=True)
class Choice:
    way: str  # "triton", "torch" or "compiled"
    tiling: tiles.Tiling = field(default_factory=dict)

    def __str__(self) -> str:
        sides = (f"{kind} {'×'.join(str(side) for side in tile[:3] if side > 1)}" for kind, tile in self.tiling.items())
        return f"{self.way} ({', '.join(sides)})" if self.tiling else self.way


#: A back end's name. Trials give a `Choice` in its place.
Backend = str | Choice
#: What "auto" does, for each call that has been tuned in this process. An entry is never replaced.
CHOSEN: dict[tuple[Call, torch.device], Choice] = {}
_WATCHERS: ContextVar[tuple[Callable[[Call, str, torch.device], object], ...]] = ContextVar("watchers", default=())


@contextmanager
def watching(watcher: Callable[[Call, str, torch.device], object]) -> Iterator[None]:
    """Tell `watcher` of each call, its back end's name and its device, before the call runs. It sees no tensor."""
    token = _WATCHERS.set((*_WATCHERS.get(), watcher))
    try:
        yield
    finally:
        _WATCHERS.reset(token)


def dispatch(
    call: Call,
    backend: Backend,
    stepwise: Callable[..., Tensor],
    closed: Callable[..., tuple[Tensor, Tensor]],
    x: Tensor,
    labels: Tensor,
    weights: Tensor,
    *rest: Any,
) -> Tensor:
    """Run `stepwise(x, labels, weights, *rest, triton)`, or else `closed`, which also says which rows it used."""
    choice = backend if isinstance(backend, Choice) else _choose(call, backend, x.device)
    arguments = labels.contiguous(), weights.detach().contiguous(), *rest
    if choice.way != "compiled":
        with tiles.using(choice.tiling):
            return stepwise(unit_stride(x), *arguments, choice.way == "triton")
    rows = x.contiguous().view_as(x) if call.backward else x.detach().contiguous()
    # Only a trial may compile. Any other call that the compiled code does not fit runs the closed form as it stands.
    stance = nullcontext() if isinstance(backend, Choice) else torch.compiler.set_stance("eager_on_recompile")
    with stance, true_fp32(x.device), torch.set_grad_enabled(call.backward):
        sums, used = _compiled(closed)(rows, *arguments)
    if call.backward:
        rows.register_hook(lambda grad: torch.where(used[:, None], grad, 0))
    return sums


def _choose(call: Call, backend: str, device: torch.device) -> Choice:
    shipped = Choice("triton" if uses_triton(backend, device) else "torch")
    for watcher in _WATCHERS.get():
        watcher(call, backend, device)
    return CHOSEN.get((call, device), shipped) if backend == "auto" else shipped


@functools.cache
def _compiled(closed: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(closed, dynamic=False, fullgraph=True)
