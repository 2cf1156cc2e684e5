"""Matrix products grouped by class, in shapes that do not depend on the labels.

Each class is padded to whole blocks of rows. One batched product sums each block, and a second adds up each class's.
"""

import torch
from torch import Tensor


def class_sums(left: Tensor, right: Tensor, labels: Tensor, used: Tensor, classes: int) -> Tensor:
    """Σ left·rightᵀ by class, as [classes, p, q]. `left` [n, p] and `right` [n, q] are zero in rows not `used`."""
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
    rows, inside = order[places.clamp_max(n - 1)], places < bounds[owners + 1, None]
    products = (left[rows] * inside[..., None]).mT @ right[rows]
    return ((names[:-1, None] == owners).float() @ products.flatten(1)).unflatten(1, products.shape[1:])
