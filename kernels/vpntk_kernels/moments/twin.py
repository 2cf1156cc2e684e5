"""Sums of scale·[u; t²] by class, with u = r₁·x and t = r₂·x, in PyTorch. With one row of `ratios`, only scale·u.

For a class's gradient [G₁; G₂], a row's is  scale·(r₁·(G₁ − u·⟨u, G₁⟩) + 2·r₂·t ⊙ (G₂ − t²·⟨t², G₂⟩)).
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vpntk_kernels.rounding import reciprocal, shrunk
from vpntk_kernels.rows.twin import Groups, rows_per_chunk


def sums(x: Tensor, ratios: Tensor, scale: Tensor, groups: Groups) -> Tensor:
    """`x` [n, d], `ratios` [orders, n] and `scale` [n] give [classes, orders·d]."""
    out = scale.new_zeros(groups.classes, len(ratios) * x.shape[1])
    for label, rows, values in _chunks(x, groups):
        totals = out[label].view(len(ratios), -1)
        totals[0] += scale[rows] @ (values * ratios[0, rows, None])
        if len(ratios) == 2:
            totals[1] += scale[rows] @ values.mul_(ratios[1, rows, None]).square_()
    return out


def gradient(grad: Tensor, x: Tensor, ratios: Tensor, normalised: Tensor, scale: Tensor, groups: Groups) -> Tensor:
    """The gradient with respect to `x`. `normalised` [n] is 1 where r₁ depends on the row, and otherwise 0."""
    out = x.new_empty(x.shape).index_fill_(0, (scale == 0).nonzero()[:, 0], 0)
    for label, rows, values in _chunks(x, groups):
        pulls = grad[label].view(len(ratios), -1)
        r = ratios[:, rows, None]
        scaled = r * scale[rows, None]
        u = values * r[0]
        dx = torch.addcmul(pulls[0], u, (u @ pulls[0] * normalised[rows])[:, None], value=-1, out=u).mul_(scaled[0])
        if len(ratios) == 2:
            t = values.mul_(r[1])
            y = t * t
            torch.addcmul(pulls[1], y, (y @ pulls[1])[:, None], value=-1, out=y)
            dx.addcmul_(y, t.mul_(scaled[1]), value=2)
        out.index_copy_(0, rows, dx.to(x.dtype))
    return out


def _chunks(x: Tensor, groups: Groups) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A class, some of its rows, and an fp32 copy of their values."""
    for label, members in groups.members.items():
        for rows in members.split(rows_per_chunk(x)):
            yield label, rows, x.index_select(0, rows).float()


def closed(x: Tensor, labels: Tensor, weights: Tensor, classes: int, orders: int) -> tuple[Tensor, Tensor]:
    """The sums as one graph for `torch.compile`, and which rows they hold."""
    squares = x.double().square()
    if orders == 1:
        ratios = reciprocal(squares.sum(1).clamp_min(1).sqrt())[None]
    else:
        ratios = reciprocal(torch.stack([squares.sum(1).sqrt(), squares.square().sum(1).sqrt().sqrt()]))
    scale = (shrunk(weights, labels, classes, (ratios > 0).all(0)) / math.sqrt(orders)).float()
    selector = torch.where(torch.arange(classes, device=x.device)[:, None] == labels, scale, 0)
    rows = torch.where(scale[:, None] > 0, x.float(), 0)
    return torch.cat([selector @ (rows * ratios[k, :, None]) ** (k + 1) for k in range(orders)], 1), scale > 0
