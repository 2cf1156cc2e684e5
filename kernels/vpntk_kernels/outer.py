"""Class-wise sums of u·uᵀ, with u = x / max(1, ‖x‖), packed so that the vector's norm is the matrix's, ‖u‖²."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vpntk_kernels import tiles
from vpntk_kernels.backend import check_rows, implementation, no_rows
from vpntk_kernels.dispatch import Backend, Call, dispatch
from vpntk_kernels.products.twin import class_sums
from vpntk_kernels.rounding import reciprocal, shrunk, true_fp32


def outer_sums(x: Tensor, labels: Tensor, weights: Tensor, classes: int, *, backend: Backend = "auto") -> Tensor:
    """Sum the upper triangle of weight·u·uᵀ by class: `x` [n, d] gives [classes, d(d+1)/2].

    Entries come in the order of `torch.triu_indices`, and those off the diagonal are multiplied by √2.
    """
    check_rows(x, labels, weights, classes)
    if len(x) == 0:
        return no_rows(x, classes, math.comb(x.shape[1] + 1, 2))
    return dispatch(Call.of("outer", x, classes), backend, _OuterSums.apply, closed, x, labels, weights, classes)


def unpack_outer(packed: Tensor) -> Tensor:
    """The symmetric matrices [..., d, d] that `outer_sums` packs as [..., d(d+1)/2]."""
    d = math.isqrt(2 * packed.shape[-1])
    if math.comb(d + 1, 2) != packed.shape[-1]:
        raise ValueError(f"a packed triangle has d(d+1)/2 entries, and no d gives {packed.shape[-1]}")
    index = torch.arange(d, device=packed.device)
    upper = (index * (2 * d - index - 1) // 2)[:, None] + index
    # Entry (i, j) of `upper` is the place of (i, j) where i ≤ j, and elsewhere is no smaller than that of (j, i).
    places = torch.minimum(upper, upper.T).view(-1)
    factors = packed.new_full((d, d), math.sqrt(0.5)).fill_diagonal_(1)
    return packed.gather(-1, places.expand(*packed.shape[:-1], -1)).unflatten(-1, (d, d)).mul_(factors)


class _OuterSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, weights: Tensor, classes: int, triton: bool) -> Tensor:
        with true_fp32(x.device):
            norms = implementation("rows", triton).power_sums(x)[0].sqrt_()
            ratio = reciprocal(norms.clamp_min(1))
            scale = shrunk(weights, labels, classes, ratio > 0).float()
            groups = implementation("rows", triton).group(labels, scale, classes)
            u = x * ratio[:, None]
            sums = implementation("products", triton).triangle_sums(u, scale, groups)
        ctx.save_for_backward(u, ratio, norms > 1, scale)
        ctx.rest = groups, triton, x.dtype, tiles.current()
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        u, ratio, clipped, scale = ctx.saved_tensors
        groups, triton, dtype, tiling = ctx.rest
        with true_fp32(u.device), tiles.using(tiling):
            # The packing is an isometry, so its adjoint is its inverse.
            du = implementation("products", triton).class_matmul(u, unpack_outer(grad), groups)
            du.addcmul_(u, (torch.linalg.vecdot(u, du) * clipped)[:, None], value=-1)
            dx = du.mul_((2 * scale * ratio)[:, None]).masked_fill_(scale[:, None] == 0, 0)
        return dx.to(dtype), None, None, None, None


def closed(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The sums as one graph for `torch.compile`, and which rows they hold."""
    ratio = reciprocal(x.double().square().sum(1).clamp_min(1).sqrt())
    scale = shrunk(weights, labels, classes, ratio > 0).float()
    u = torch.where(scale[:, None] > 0, x * ratio[:, None], 0)
    i, j = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
    squares = class_sums(u * scale[:, None], u, labels, scale > 0, classes)
    return squares[:, i, j] * torch.where(i == j, 1.0, math.sqrt(2)), scale > 0
