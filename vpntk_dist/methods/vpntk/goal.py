"""Reading the release's class means: most of their noise is removed, and what is left of the signal is noted.

The noise is the same in every direction, and the signal lies in few. So each mean is turned into the directions in
which some starting images vary, and Wiener's filter shrinks it there, in groups. Those images come from the release.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_dist.classifier.views import Centred
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.fitting.denoise import class_gains, cosine_basis, shrink_classes, spectral_groups
from vpntk_dist.engine.signals import taps
from vpntk_dist.release.recipe import ViewSpec
from vpntk_dist.release.release import Release

#: Directions are ranked, and filtered in groups that double in size. The first group has this many.
_FIRST_GROUP = 8
#: The first four groups. The examples say little about the order of the rest, which form one group.
_LEADING = 120
#: The examples that an extractor gets at once.
_BATCH = 16


class Estimate(NamedTuple):
    """What one site's release says of one view."""

    #: [classes, dim], filtered.
    means: Tensor
    #: [k, dim], orthonormal. A map has none.
    directions: Tensor
    #: [classes, k + 1]: the part of a class's departure that the filter kept, in each direction and then in all others.
    gains: Tensor


def matched_views(feature_map: FeatureMap) -> list[ViewSpec]:
    """Those that hold class means of what an extractor sees: as maps, or as centred rows."""
    recipe = feature_map.recipe
    means = (spec for spec in recipe.views if spec.by_class and spec.kind == "mean")
    deep = (spec for spec in means if taps([spec.signal], recipe.signals))
    return [spec for spec in deep if is_map(feature_map, spec) or isinstance(feature_map.maker(spec.signal), Centred)]


def site_maps(release: Release, shared: FeatureMap) -> list[FeatureMap]:
    """The feature map of each site of a release. Each site has centres of its own, so their means cannot be added."""
    maps = [shared.sibling() for _ in release.sites]
    for own, site in zip(maps, release.sites, strict=True):
        own.adapt_all(site)
    return maps or [shared]


def is_map(feature_map: FeatureMap, spec: ViewSpec) -> bool:
    """Whether a view keeps the places of things."""
    return len(feature_map.views[spec.name].shape) == 3


@torch.no_grad()
def read_means(site: Release, feature_map: FeatureMap, examples: Tensor) -> dict[str, Estimate]:
    """By view. `examples` are starting images."""
    specs = matched_views(feature_map)
    names = signal_names(specs)
    batches = [feature_map.signals(batch.to(feature_map.compute.device), names) for batch in examples.split(_BATCH)]
    estimates = {}
    for spec in specs:
        signals = torch.cat([batch.pop(spec.signal) for batch in batches]).cpu()
        read = _of_maps if is_map(feature_map, spec) else _of_rows
        estimate = read(*site.mean(spec.name), site.proportions(), signals)
        estimates[spec.name] = Estimate(*(part.float() for part in estimate))
    return estimates


def _of_rows(means: Tensor, noise: Tensor, proportions: Tensor, examples: Tensor) -> Estimate:
    """Where the release says nothing, the examples' mean is a better guess than zero."""
    usual = examples.mean(0)
    directions = _directions(examples)
    leading = min(_LEADING, len(directions) - 1)
    groups = _ranks(len(directions))
    groups[leading:] = groups[leading]
    turned = (means - usual) @ directions
    filtered = usual + shrink_classes(turned, noise, proportions, groups) @ directions.T
    gains = class_gains(turned, noise, proportions, groups)
    return Estimate(filtered, directions.T[:leading], gains[:, : leading + 1])


def _of_maps(means: Tensor, noise: Tensor, proportions: Tensor, examples: Tensor) -> Estimate:
    """Along the channels' principal directions, and in the cosine spectrum of the places."""
    _, channels, grid, _ = examples.shape
    directions = _directions(examples.permute(0, 2, 3, 1).flatten(0, 2))
    basis = cosine_basis(grid).double()
    turned = directions.T @ means.view(-1, channels, grid * grid)
    spectra = basis @ turned.unflatten(2, (grid, grid)) @ basis.T
    groups = spectral_groups(_ranks(channels), grid)
    spectra = shrink_classes(spectra.flatten(1), noise, proportions, groups).view_as(spectra)
    filtered = (directions @ (basis.T @ spectra @ basis).flatten(2)).flatten(1)
    return Estimate(filtered, filtered[:0], torch.ones_like(noise))


def _directions(rows: Tensor) -> Tensor:
    """The rows' principal directions, a column each, largest first."""
    return torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.flip(1)


def _ranks(count: int) -> Tensor:
    return (torch.arange(count) + _FIRST_GROUP).log2().long()
