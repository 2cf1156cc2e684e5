"""The sums of several sites' releases, added up as if one site had held all the images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vpntk_dist.common.tensors import Tensors
from vpntk_dist.embedding.extractors import POOLED
from vpntk_dist.embedding.recipe import ViewSpec
from vpntk_dist.embedding.release import Release


def pooled(sites: Sequence[Release]) -> Release:
    """Moments about each site's own centre are first moved to the common one.

    A view that adapts in any other way means something else at each site. Its readers go to `Release.sources`.
    """
    first = sites[0]
    totals: Tensors = {}
    merged = Release(first.recipe, first.guarantee, first.classes, totals, pinned=first.pinned, sites=tuple(sites))
    for view in sorted(first.recipe.views, key=lambda view: view.round):
        totals[view.name] = torch.stack([_recentred(site, merged, view) for site in sites]).sum(0)
    return merged


def _recentred(site: Release, merged: Release, view: ViewSpec) -> Tensor:
    """A site's row u is ratio·u + shift about the common centre. This is exact but for clipping and normalising."""
    means = _means_beside(site, view)
    if view.centre is None or means is None or (view.radius is None and view.signal != POOLED):
        return site.sums[view.name]
    own, common = site.centre(view.centre), merged.centre(view.centre)
    ratio, shift = _radius(view, own) / _radius(view, common), (own - common) / _radius(view, common)
    by_class = means.by_class
    if len(own) > 1 and not by_class:
        return site.sums[view.name]
    counts = site.counts()[:, None] if by_class else site.counts().sum().view(1, 1)
    if view.kind == "mean":
        return ratio * site.sums[view.name] + view.scale * counts * shift
    # Σ (ratio·u + shift)² = ratio²·Σ u² + shift·leverᵀ + lever·shiftᵀ
    lever = ratio * site.sums[means.name] / means.scale + counts * shift / 2
    shift = shift.expand_as(lever)
    cross = shift[:, :, None] * lever[:, None] if view.by_class else (shift.T @ lever)[None]
    rows, columns = torch.triu_indices(*cross.shape[1:])
    packed = (cross + cross.mT)[:, rows, columns] * torch.where(rows == columns, 1, math.sqrt(2))
    square = ratio.square() if view.by_class else ratio.square().mean()
    return square * site.sums[view.name] + view.scale * packed


def _means_beside(release: Release, view: ViewSpec) -> ViewSpec | None:
    """For a first or second moment, the view that holds the sums of the same rows."""
    if view.kind != "outer":
        return view if view.kind == "mean" else None
    rows = (view.signal, view.centre, view.radius, view.options)
    alike = (
        other for other in release.recipe.views if (other.signal, other.centre, other.radius, other.options) == rows
    )
    return next((other for other in alike if other.kind == "mean" and other.by_class >= view.by_class), None)


def _radius(view: ViewSpec, centre: Tensor) -> Tensor:
    """What rows were divided by [groups, 1]. Unit vectors lie about √(1 − ‖centre‖²) from their mean."""
    if view.radius is not None:
        return centre.new_full((len(centre), 1), view.radius)
    return (1 - centre.square().sum(1, keepdim=True)).clamp_min(0.01).sqrt()
