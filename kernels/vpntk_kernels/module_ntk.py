"""Class-wise sums of normalised NTK features for any module, from per-sample gradients taken a chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from vpntk_kernels.backend import check_rows, implementation, no_rows, uses_triton
from vpntk_kernels.rounding import reciprocal, shrunk, true_fp32

CHUNK_ELEMENTS = 2**24


def module_ntk_sums(
    x: Tensor, labels: Tensor, weights: Tensor, module: nn.Module, classes: int, *, backend: str = "auto"
) -> Tensor:
    """Sum weight·∇θf(x) / ‖∇θf(x)‖ by class, with the module's outputs summed: `x` [n, ...] gives [classes, dim].

    θ is all of `module.parameters()`, flattened in that order. The module runs in fp32 and in eval mode, and sees one
    row at a time. A row whose gradient is zero adds zero. The gradients come from PyTorch, and
    `backend` says what normalises and sums them.
    """
    check_rows(x, labels, weights, classes, flat=False)
    triton = uses_triton(backend, x.device)
    dim = sum(parameter.numel() for parameter in module.parameters())
    if dim == 0:
        raise ValueError("the module has no parameters, so it has no NTK features")
    if len(x) == 0:
        return no_rows(x, classes, dim)
    return _ModuleSums.apply(x, labels.contiguous(), weights, module, classes, dim, triton)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _gradients(module: nn.Module, x: Tensor) -> Tensor:
    """∇θf for each row: [n, dim]."""

    def local(tensor: Tensor) -> Tensor:
        return tensor.detach().to(x.device, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    parameters = {name: local(tensor) for name, tensor in module.named_parameters()}
    buffers = {name: local(tensor) for name, tensor in module.named_buffers()}

    def output(theta: dict[str, Tensor], row: Tensor) -> Tensor:
        return torch.func.functional_call(module, (theta, buffers), (row[None],)).sum()

    with _evaluating(module):
        gradients = torch.func.vmap(torch.func.grad(output), in_dims=(None, 0))(parameters, x.float())
    return torch.cat([gradient.reshape(len(x), -1) for gradient in gradients.values()], 1)


class _ModuleSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, labels: Tensor, weights: Tensor, module: nn.Module, classes: int, dim: int, triton: bool
    ) -> Tensor:
        by_row = implementation("rows", triton)
        moments = implementation("moments", triton)
        # The module never sees a row that is not finite: it might raise, or turn it into a finite gradient.
        finite = x.isfinite().reshape(len(x), -1).all(1)
        x = torch.where(finite.view(-1, *[1] * (x.ndim - 1)), x, 0)
        weights = torch.where(finite, weights, 0)
        step = max(1, CHUNK_ELEMENTS // dim)
        sums = weights.new_zeros(classes, dim)
        chunks = []
        with true_fp32(x.device):
            for rows, own, row_weights in zip(x.split(step), labels.split(step), weights.split(step), strict=True):
                gradients = _gradients(module, rows)
                ratios = reciprocal(by_row.power_sums(gradients).sqrt_())
                scale = shrunk(row_weights, own, classes, ratios[0] > 0).float()
                # A chunk holds few of many classes. Only the twin asks which, since that waits for the device.
                present = slice(None)
                count = classes
                if not triton:
                    present, own = own.clamp(0, classes - 1).unique(return_inverse=True)
                    count = int(own.max()) + 1
                grouped = by_row.group(own, scale, count)
                sums[present] += moments.sums(gradients, ratios, scale, grouped)
                chunks.append((present, ratios, scale, grouped))
        ctx.rest = x, module, moments, step, chunks
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, module, moments, step, chunks = ctx.rest
        dx = torch.zeros_like(x)
        grad = grad.contiguous()
        with true_fp32(x.device):
            for rows, out, (present, ratios, scale, groups) in zip(x.split(step), dx.split(step), chunks, strict=True):
                with torch.enable_grad():
                    rows = rows.detach().requires_grad_()
                    gradients = _gradients(module, rows)
                if gradients.requires_grad:
                    pull = moments.gradient(grad[present], gradients, ratios, torch.ones_like(scale), scale, groups)
                    (own,) = torch.autograd.grad(gradients, rows, pull, materialize_grads=True)
                    out.copy_(own.masked_fill((scale == 0).view(-1, *[1] * (x.ndim - 1)), 0))
        return dx, None, None, None, None, None, None
