"""Matrix products grouped by class, in PyTorch: one GEMM for each class that has rows."""

import functools
import math

import torch
from torch import Tensor

from vpntk_kernels.rows.twin import Groups

#: A triangle is multiplied in panels of at least this many rows, each from the diagonal on.
PANEL = 128


def layer_sums(left: Tensor, right: Tensor, scale: Tensor, groups: Groups, out: Tensor) -> None:
    """Fill `out` [classes, p·q + p] with Σ scale·left·rightᵀ, then Σ scale·left, for left [n, p] and right [n, q]."""
    p = left.shape[1]
    q = right.shape[1]
    if len(groups.members) < groups.classes:
        out.zero_()
    for label, rows in groups.members.items():
        scaled = left.index_select(0, rows).mul_(scale[rows, None])
        torch.mm(scaled.T, right.index_select(0, rows).float(), out=out[label, : p * q].view(p, q))
        torch.sum(scaled, 0, out=out[label, p * q :])


def triangle_sums(u: Tensor, scale: Tensor, groups: Groups) -> Tensor:
    """The upper triangle of Σ scale·u·uᵀ, row by row, with the entries off the diagonal times √2."""
    d = u.shape[1]
    places = _triangle(d, u.device)
    square = u.new_empty(d, d)
    out = u.new_zeros(groups.classes, len(places))
    panel = max(PANEL, -(-d // 8))
    for label, rows in groups.members.items():
        chosen = u.index_select(0, rows)
        scaled = chosen * (scale[rows, None] * math.sqrt(2))
        for start in range(0, d, panel):
            torch.mm(scaled[:, start : start + panel].T, chosen[:, start:], out=square[start : start + panel, start:])
        square.diagonal().mul_(math.sqrt(0.5))
        torch.index_select(square.view(-1), 0, places, out=out[label])
    return out


@functools.lru_cache(maxsize=4)
def _triangle(d: int, device: torch.device) -> Tensor:
    """Where the upper triangle lies in a flat d × d matrix."""
    i, j = torch.triu_indices(d, d, device=device)
    return j + i * d


def class_matmul(x: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """Each row of `x` [n, p] times its class's matrix [classes, p, q], in fp32. A row in no group gives zeros."""
    out = x.new_zeros(len(x), matrices.shape[2], dtype=torch.float32)
    for label, rows in groups.members.items():
        out.index_copy_(0, rows, x.index_select(0, rows).float() @ matrices[label])
    return out


def class_sums(left: Tensor, right: Tensor, labels: Tensor, used: Tensor, classes: int) -> Tensor:
    """Σ left·rightᵀ by class, as [classes, p, q]. `left` [n, p] and `right` [n, q] are zero in rows not `used`.

    For the closed forms: no shape depends on the labels. Each class is padded to whole blocks of rows. One batched
    product sums each block, and a second adds up each class's.
    """
    n = len(labels)
    if classes == 1:
        return (left.T @ right)[None]
    size = -(-n // (2 * classes))
    blocks, names = (torch.arange(count, device=labels.device) for count in (n // size + classes, classes + 1))
    keys, order = torch.where(used, labels, classes).sort(stable=True)
    bounds = torch.searchsorted(keys, names)
    counts = (bounds.diff() + size - 1) // size
    ends = counts.cumsum(0)
    owners = torch.searchsorted(ends, blocks, right=True).clamp_max(classes - 1)
    firsts = bounds[owners] + (blocks - (ends - counts)[owners]) * size
    places = firsts[:, None] + torch.arange(size, device=labels.device)
    rows = order[places.clamp_max(n - 1)]
    inside = places < bounds[owners + 1, None]
    products = (left[rows] * inside[..., None]).mT @ right[rows]
    return ((names[:-1, None] == owners).float() @ products.flatten(1)).unflatten(1, products.shape[1:])
