"""Sums of scale·[u; t²] by class, with u = r₁·x and t = r₂·x, in PyTorch. With one row of `ratios`, only scale·u.

For a class's gradient [G₁; G₂], a row's is  scale·(r₁·(G₁ − u·⟨u, G₁⟩) + 2·r₂·t ⊙ (G₂ − t²·⟨t², G₂⟩)).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vpntk_kernels.groups.twin import Groups, rows_per_chunk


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
