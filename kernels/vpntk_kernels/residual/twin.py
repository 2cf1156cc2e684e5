"""The sum of clipped residual gradients, in PyTorch. Every product has the shape of one block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_kernels.rounding import BLOCK_ROWS, LARGEST_NTK_SQUARE, shrunk
from vpntk_kernels.rows.twin import long_on_cpu, power_bounds, power_sums

#: Rows are read three times, so they are taken in chunks of whole blocks that stay in a CPU's last cache.
CHUNK_ELEMENTS = 2**21


def sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> Tensor:
    """float64 [classes, d]."""
    total = torch.zeros_like(head, dtype=torch.float64)
    step = BLOCK_ROWS * max(1, CHUNK_ELEMENTS // (BLOCK_ROWS * max(head.shape)))
    for chunk in zip(x.split(step), labels.split(step), weights.split(step), strict=True):
        rows, row_labels, row_weights = _whole_blocks(*chunk)
        x_square = _squares(rows)
        logits = torch.cat([head @ block.T for block in rows.split(BLOCK_ROWS)], 1).T
        scaled, used = _coefficients(logits, x_square, row_labels, row_weights, clip)
        # On a CPU, asking is free and saves a copy of the rows.
        if not (x.device.type == "cpu" and x_square.isfinite().all()):
            rows = torch.where(used[:, None], rows, 0)
        for coefficients, block in zip(scaled.split(BLOCK_ROWS), rows.split(BLOCK_ROWS), strict=True):
            total += coefficients.T @ block
    return total


def closed(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor) -> tuple[Tensor, Tensor]:
    """The sums as one graph for `torch.compile`, and which rows they hold."""
    rows, labels, weights = _whole_blocks(x, labels, weights)
    scaled, used = _coefficients(rows @ head.T, rows.double().square().sum(1), labels, weights, clip)
    blocks = torch.where(used[:, None], rows, 0).unflatten(0, (-1, BLOCK_ROWS))
    partial_sums = scaled.unflatten(0, (-1, BLOCK_ROWS)).mT @ blocks
    return partial_sums.sum(0, dtype=torch.float64), used[: len(x)]


def _whole_blocks(x: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows in fp32, padded with rows of weight 0."""
    if missing := -len(x) % BLOCK_ROWS:
        return F.pad(x.float(), (0, 0, 0, missing)), F.pad(labels, (0, missing)), F.pad(weights, (0, missing))
    return x.float(), labels, weights


def _squares(rows: Tensor) -> Tensor:
    if long_on_cpu(rows):
        bounds, _ = power_bounds(rows.detach().numpy())
        return torch.from_numpy(bounds[0])
    return power_sums(rows)[0]


def _coefficients(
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
