"""Loss scaling for a frozen fp16 network: its gradients are scaled on the way in, and unscaled in fp32 on the way out.

Each row gets its own power of two, from its own gradient. So no step is skipped, the optimiser and the checkpoint know
nothing of it, and the result does not depend on how a batch is cut among ranks and micro-batches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Network = Callable[[Tensor], Sequence[Tensor]]
#: The powers of two to which a row's largest entry is brought. The next is tried for the rows that overflow.
_EXPONENTS = (8, 2, -4, -10)


def with_scaled_gradients(network: Network, x: Tensor) -> Sequence[Tensor]:
    """`network(x)` in fp32, for fp32 `x`. No row of its outputs may depend on another row of `x`."""
    return _Scaled.apply(network, x)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Network, x: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            outputs = network(x)
        ctx.save_for_backward(x, *outputs)
        return tuple(output.detach().float() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor | None]:
        x, *outputs = ctx.saved_tensors
        largest = torch.stack([grad.flatten(1).abs().amax(1) for grad in grads]).amax(0)
        unit = largest.clamp_min(2.0**-100).log2().ceil().neg().exp2()
        result = torch.full_like(x, torch.nan)
        for exponent in _EXPONENTS:
            scale = unit * 2.0**exponent
            scaled = [(g * _by_row(scale, g)).to(output.dtype) for g, output in zip(grads, outputs, strict=True)]
            found = torch.autograd.grad(outputs, x, scaled, retain_graph=True)[0] / _by_row(scale, x)
            result = torch.where(_by_row(_finite(result), x), result, found)
            if _finite(result).all():
                break
        return None, result


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _finite(rows: Tensor) -> Tensor:
    return rows.isfinite().flatten(1).all(1)
