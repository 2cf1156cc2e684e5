"""Class-wise sums of normalised NTK features, from the factors of each layer's gradient.

    N² = Σ_l ‖g_l‖²·(‖a_l‖² + 1)        sum_c[l] = Σ_{i in class c} (w_i / N_i)·g_{l,i}·[a_{l,i}; 1]ᵀ

The output layer's rows are all equal. One is kept, which makes it a layer with g = √outputs.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vpntk_kernels import tiles
from vpntk_kernels.backend import check_rows, implementation, load, no_rows
from vpntk_kernels.dispatch import Backend, Call, dispatch
from vpntk_kernels.ntk import twin
from vpntk_kernels.ntk.network import Network, Operands
from vpntk_kernels.rounding import LARGEST_NTK_SQUARE, shrunk, true_fp32


def ntk_sums(
    x: Tensor,
    labels: Tensor,
    weights: Tensor,
    network: Network,
    classes: int,
    *,
    backend: Backend = "auto",
    surrogate: float = 0.0,
) -> Tensor:
    """Sum weight·∇θf(x) / ‖∇θf(x)‖ by class: `x` [n, d] gives [classes, network.dim].

    A ReLU's mask has no gradient. With `surrogate` > 0, the backward pass gives it the slope of
    sigmoid(surrogate·preactivation). The forward pass does not depend on `surrogate`.
    """
    check_rows(x, labels, weights, classes)
    if x.shape[1] != network.weights[0].shape[1]:
        raise ValueError(f"the network takes rows of length {network.weights[0].shape[1]}, not {x.shape[1]}")
    if not 0 <= surrogate < math.inf:
        raise ValueError(f"surrogate must be finite and at least 0, not {surrogate}")
    if len(x) == 0:
        return no_rows(x, classes, network.dim)
    widths = tuple(len(weight) for weight in network.weights)
    call = Call.of("ntk", x, classes, widths=widths, layer_norm=network.layer_norm, surrogate=float(surrogate))
    operands = network.operands(x.device, x.dtype)
    return dispatch(call, backend, _sums, twin.closed, x, labels, weights, operands, classes, float(surrogate))


def _sums(
    x: Tensor, labels: Tensor, weights: Tensor, network: Operands, classes: int, surrogate: float, triton: bool
) -> Tensor:
    if triton and len(network.weights) == 1 and not network.layer_norm:
        keep = x.requires_grad and torch.is_grad_enabled()
        return _ShallowSums.apply(x, labels, weights, network, classes, surrogate, keep)
    return _LayerSums.apply(x, labels, weights, network, classes, surrogate, triton)


class _ShallowSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        labels: Tensor,
        weights: Tensor,
        network: Operands,
        classes: int,
        surrogate: float,
        keep: bool,
    ) -> Tensor:
        sums, trace = load("ntk.shallow").forward(x, labels, weights, network, classes, keep)
        ctx.save_for_backward(x, labels)  # the trace holds the labels too, but only this notices a change in place
        ctx.rest = (trace, network, surrogate)
        ctx.tiling = tiles.current()
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with tiles.using(ctx.tiling):
            dx = load("ntk.shallow_backward").backward(grad.contiguous(), ctx.saved_tensors[0], *ctx.rest)
        return dx, None, None, None, None, None, None


def _blocks(sums: Tensor, layers: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    return sums.split([g.shape[1] * (a.shape[1] + 1) for g, a in layers], 1)


class _LayerSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        labels: Tensor,
        weights: Tensor,
        network: Operands,
        classes: int,
        surrogate: float,
        triton: bool,
    ) -> Tensor:
        factors, rows, products = (implementation(name, triton) for name in ("ntk", "rows", "products"))
        with true_fp32(x.device):
            z = factors.preactivate(x, network)
            slopes, inputs = factors.factors(z, network)
            layers = twin.layers(x, slopes, inputs, network)
            squares = torch.stack([rows.power_sums(factor)[0] for layer in layers for factor in layer])
            g_squares = squares[0::2]
            a_squares = squares[1::2] + 1
            norm_square = (g_squares * a_squares).sum(0)
            usable = (norm_square <= LARGEST_NTK_SQUARE) & (squares <= LARGEST_NTK_SQUARE).all(0)
            scale = torch.where(usable, shrunk(weights, labels, classes, usable) * norm_square.rsqrt(), 0).float()
            groups = implementation("rows", triton).group(labels, scale, classes)
            sums = x.new_empty(classes, network.dim, dtype=torch.float32)
            for (g, a), block in zip(layers, _blocks(sums, layers), strict=True):
                products.layer_sums(g, a, scale, groups, block)
        ctx.save_for_backward(x, labels, z, scale, g_squares / norm_square, a_squares / norm_square)
        ctx.rest = network, groups, surrogate, triton, tiles.current()
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """With G a class's gradient and p = ⟨G, ∇θf⟩, a row's loss is w·p / N. Up to the common factor w / N,

        ∂/∂a = g·G − p·(‖g‖² / N²)·a        ∂/∂g = G·[a; 1] − p·((‖a‖² + 1) / N²)·g

        and autograd carries these back to z₁ through the factors, which are computed again.
        """
        x, labels, z, scale, g_shares, a_shares = ctx.saved_tensors
        network, groups, surrogate, triton, tiling = ctx.rest
        class_matmul = implementation("products", triton).class_matmul
        labels = labels.clamp(0, len(grad) - 1)
        with true_fp32(x.device), tiles.using(tiling):
            with torch.enable_grad():
                z = z.detach().requires_grad_()
                layers = twin.layers(x.detach().float(), *twin.factors(z, network, surrogate), network)
            p = torch.zeros_like(scale)
            pulls = []
            for index, ((g, a), block) in enumerate(zip(layers, _blocks(grad, layers), strict=True)):
                matrices = block[:, : -g.shape[1]].unflatten(1, (g.shape[1], a.shape[1]))
                bias = block[:, -g.shape[1] :].index_select(0, labels)
                da = class_matmul(g, matrices, groups)
                p += torch.linalg.vecdot(da, a) + torch.linalg.vecdot(bias, g)
                pulls.append((a, da, g_shares[index]))
                if g.requires_grad:
                    pulls.append((g, class_matmul(a, matrices.mT, groups).add_(bias), a_shares[index]))
            dx, *others = (
                pull.addcmul_(factor, (p * share).float()[:, None], value=-1) for factor, pull, share in pulls
            )
            (dz,) = torch.autograd.grad([factor for factor, _, _ in pulls[1:]], z, others)
            dx.addmm_(dz, network.weights[0].float()).mul_(scale[:, None])
        return dx.masked_fill_(scale[:, None] == 0, 0).to(x.dtype), None, None, None, None, None, None
