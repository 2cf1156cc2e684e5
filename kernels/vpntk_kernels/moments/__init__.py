"""Class-wise sums of clipped rows, and of per-position first and second moments.

    mean:     x / max(1, ‖x‖)
    moments:  [x / ‖x‖; x² / ‖x²‖] / √2

Both are computed as scale·[r₁·x; (r₂·x)²], where r₁ = 1/‖x‖ and r₂ = 1/‖x²‖^½ are taken in float64.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vpntk_kernels import tiles
from vpntk_kernels.backend import check_rows, implementation, no_rows
from vpntk_kernels.dispatch import Backend, Call, dispatch
from vpntk_kernels.moments import cpu, twin
from vpntk_kernels.rounding import reciprocal, shrunk, true_fp32
from vpntk_kernels.rows.twin import group, long_on_cpu


def mean_sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int, *, backend: Backend = "auto") -> Tensor:
    """Sum weight·x / max(1, ‖x‖) by class: `x` [n, d] gives [classes, d]."""
    return _sums(x, labels, weights, classes, backend, orders=1)


def moment_sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int, *, backend: Backend = "auto") -> Tensor:
    """Sum weight·[x / ‖x‖; x² / ‖x²‖] / √2 by class: `x` [n, d] gives [classes, 2d]. A zero row adds zero."""
    return _sums(x, labels, weights, classes, backend, orders=2)


def _sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int, backend: Backend, orders: int) -> Tensor:
    check_rows(x, labels, weights, classes)
    if len(x) == 0:
        return no_rows(x, classes, orders * x.shape[1])
    call = Call.of("mean" if orders == 1 else "moments", x, classes)
    return dispatch(call, backend, _MomentSums.apply, twin.closed, x, labels, weights, classes, orders)


def _forward(
    x: Tensor, labels: Tensor, weights: Tensor, classes: int, orders: int, triton: bool
) -> tuple[Tensor, tuple[Tensor, ...], Any]:
    if not triton and long_on_cpu(x):
        sums, *terms = cpu.forward(x, labels, weights, classes, orders)
        return sums, tuple(terms), group(labels, terms[-1], classes) if terms else None
    with true_fp32(x.device):
        norms = implementation("rows", triton).power_sums(x, fourth=orders == 2).sqrt_()
        if orders == 2:
            norms[1].sqrt_()
        else:
            norms.clamp_min_(1)
        ratios = reciprocal(norms)
        # A row inside the unit ball is not clipped, so its norm has no part in its gradient.
        normalised = (norms[0] > (1 if orders == 1 else 0)).float()
        scale = (shrunk(weights, labels, classes, (ratios > 0).all(0)) / math.sqrt(orders)).float()
        groups = implementation("rows", triton).group(labels, scale, classes)
        return implementation("moments", triton).sums(x, ratios, scale, groups), (ratios, normalised, scale), groups


class _MomentSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, labels: Tensor, weights: Tensor, classes: int, orders: int, triton: bool
    ) -> Tensor:
        sums, terms, groups = _forward(x, labels, weights, classes, orders, triton)
        ctx.save_for_backward(x, *terms)
        ctx.rest = groups, triton, tiles.current()
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        groups, triton, tiling = ctx.rest
        with true_fp32(grad.device), tiles.using(tiling):
            dx = implementation("moments", triton).gradient(grad.contiguous(), *ctx.saved_tensors, groups)
        return dx, None, None, None, None, None
