"""The sum of clipped residual gradients, in PyTorch."""

import torch
from torch import Tensor

from vpntk_kernels.powers import cpu
from vpntk_kernels.powers.twin import power_sums
from vpntk_kernels.rounding import LARGEST_NTK_SQUARE, shrunk

#: Rows are read three times, so they are taken in chunks that stay in a CPU's last cache.
CHUNK_ELEMENTS = 2**21


def sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> Tensor:
    out, on_cpu = torch.zeros_like(head), x.device.type == "cpu"
    step = max(64, CHUNK_ELEMENTS // max(head.shape)) * (1 if on_cpu else 32)
    for rows, row_labels, row_weights in zip(x.split(step), labels.split(step), weights.split(step), strict=True):
        rows = rows.float()
        x_square = (
            torch.from_numpy(cpu.power_sums(rows.detach().numpy())[0][0]) if cpu.suits(rows) else power_sums(rows)[0]
        )
        scaled, used = coefficients((head @ rows.T).T, x_square, row_labels, row_weights, clip)
        # On a CPU, asking is free and saves a copy of the rows.
        if not (on_cpu and x_square.isfinite().all()):
            rows = torch.where(used[:, None], rows, 0)
        out += scaled.T @ rows
    return out


def coefficients(
    logits: Tensor, x_square: Tensor, labels: Tensor, weights: Tensor, clip: Tensor
) -> tuple[Tensor, Tensor]:
    """w·r / max(‖r‖·‖x‖, clip) in fp32, and which rows add anything. The others' coefficients are zero."""
    own = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    others = torch.where(own, 0, logits.softmax(1)).double()
    # The label's own entry is p − 1, which would cancel where the head is sure.
    residuals = torch.where(own, -others.sum(1, keepdim=True), others)
    norms = (residuals.square().sum(1) * x_square).sqrt()
    usable = (x_square <= LARGEST_NTK_SQUARE) & (norms <= LARGEST_NTK_SQUARE)
    scale = shrunk(weights, labels, logits.shape[1], usable) / norms.maximum(clip)
    return torch.where(scale[:, None] > 0, residuals * scale[:, None], 0).float(), scale > 0
