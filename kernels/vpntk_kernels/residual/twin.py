"""The sum of clipped residual gradients, in PyTorch."""

import torch
from torch import Tensor

from vpntk_kernels.groups.twin import rows_per_chunk
from vpntk_kernels.powers.twin import power_sums
from vpntk_kernels.rounding import LARGEST_NTK_SQUARE, shrunk


def sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: float) -> Tensor:
    out = torch.zeros_like(head)
    step = max(rows_per_chunk(x), len(head))
    for rows, row_labels, row_weights in zip(x.split(step), labels.split(step), weights.split(step), strict=True):
        rows = rows.float()
        residuals = (rows @ head.T).softmax(1).double()
        residuals -= (row_labels[:, None] == torch.arange(len(head), device=x.device)).double()
        x_square = power_sums(rows)[0]
        norms = (residuals.square().sum(1) * x_square).sqrt_()
        usable = (x_square <= LARGEST_NTK_SQUARE) & norms.isfinite()
        scale = shrunk(row_weights, row_labels, len(head), usable) / norms.clamp_min(clip)
        coefficients = torch.where(usable[:, None], residuals * scale[:, None], 0).float()
        # On a CPU, asking is free and saves a copy of the rows.
        if x.device.type != "cpu" or not usable.all():
            rows = torch.where(usable[:, None], rows, 0)
        out.addmm_(coefficients.T, rows)
    return out
