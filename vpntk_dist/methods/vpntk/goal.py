"""What the descent aims at: the release's class means, with most of their noise removed.

The noise is the same in every direction, and the signal lies in few. So each mean is turned into the directions in
which some starting images vary, and Wiener's filter shrinks it there, in groups. Those images come from the release.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_dist.classifier.views import Centred
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.fitting.denoise import cosine_basis, shrink_classes, spectral_groups
from vpntk_dist.engine.ntk import Ntk
from vpntk_dist.engine.signals import taps
from vpntk_dist.engine.views import Mean, unit
from vpntk_dist.release.recipe import ViewSpec
from vpntk_dist.release.release import Release

#: Directions are ranked, and filtered in groups that double in size. The first group has this many.
_FIRST_GROUP = 8
#: The examples that an extractor gets at once.
_BATCH = 16
#: Noise must not make the rows' distance from their centre seem less than this.
_LEAST_RADIUS = 0.1


class Home(NamedTuple):
    """Centred rows have norm 1, so they cannot show how far an image strays. The rows before the centring do."""

    signal: str
    #: [classes, dim]: that signal's class means.
    rows: Tensor
    #: [classes]: what an image's squared distance from them counts for.
    weights: Tensor


def matched_views(feature_map: FeatureMap) -> list[ViewSpec]:
    """Those that hold class means of what an extractor sees."""
    recipe = feature_map.recipe
    by_class = (spec for spec in recipe.views if spec.by_class and feature_map.views[spec.name].matched)
    return [spec for spec in by_class if taps([spec.signal], recipe.signals)]


def site_maps(release: Release, shared: FeatureMap) -> list[FeatureMap]:
    """The feature map of each site of a release. Each site has centres of its own, so their means cannot be added."""
    maps = [shared.sibling() for _ in release.sites]
    for own, site in zip(maps, release.sites, strict=True):
        own.adapt_all(site)
    return maps or [shared]


def is_map(feature_map: FeatureMap, spec: ViewSpec) -> bool:
    """Whether a view keeps the places of things."""
    return len(feature_map.views[spec.name].shape) == 3


def home_of(feature_map: FeatureMap, spec: ViewSpec, goal: Tensor, weights: Tensor) -> Home | None:
    """Undo the two centrings of a mean. The weights are divided by the usual squared distance.

    Unit rows that lie at about r from the first centre, in directions whose mean is the second, have
    1 = ‖first‖² + 2r·⟨first, second⟩ + r².
    """
    signal = feature_map.maker(spec.signal)
    if not isinstance(signal, Centred) or not isinstance(feature_map.views[spec.name], Mean):
        return None
    first, second = signal.standardiser.centres
    along = first @ second
    radius = ((along.square() + 1 - first @ first).clamp_min(0).sqrt() - along).clamp_min(_LEAST_RADIUS)
    directions = second + (1 - second @ second).clamp_min(0).sqrt() * goal
    return Home(signal.spec.needs[0], first + radius * directions, weights / radius.square())


@torch.no_grad()
def read_means(site: Release, feature_map: FeatureMap, examples: Tensor) -> Tensors:
    """By view, one site's filtered means [classes, dim]. `examples` are starting images."""
    specs = matched_views(feature_map)
    names = signal_names(specs)
    batches = [feature_map.signals(batch.to(feature_map.compute.device), names) for batch in examples.split(_BATCH)]
    signals = {name: torch.cat([batch.pop(name) for batch in batches]) for name in names}
    return {spec.name: _filtered(site, feature_map, spec, signals[spec.signal]).float() for spec in specs}


def _filtered(site: Release, feature_map: FeatureMap, spec: ViewSpec, examples: Tensor) -> Tensor:
    means, noise = site.mean(spec.name)
    proportions = site.proportions()
    if is_map(feature_map, spec):
        return _filtered_maps(means, noise, proportions, examples.cpu())
    # Where the release says nothing, the examples' mean is a better guess than zero.
    labels = examples.new_zeros(len(examples), dtype=torch.int64)
    weights = examples.new_full((len(examples),), 1 / len(examples))
    usual = feature_map.sums([spec], {spec.signal: examples}, labels, weights)[spec.name][0].cpu()
    departures = means - usual
    directions = _directions(unit(examples).cpu())
    view = feature_map.views[spec.name]
    # An NTK begins with a row for each hidden unit, and a mean is one such row.
    units = spec.options["widths"][0] if isinstance(view, Ntk) else int(isinstance(view, Mean))
    rows, rest = departures.tensor_split([units * view.width], 1)
    turned = rows.unflatten(1, (units, view.width)) @ directions
    groups = _ranks(view.width).expand(units, -1)
    mixing = torch.eye(units, dtype=torch.float64)
    if isinstance(view, Ntk):
        # Along the output weights, the units' rows add up to the mean. Across them lies the spread.
        mixing = _directions(view.network.weights[1].cpu())
        groups = 2 * groups + (torch.arange(units) > 0)[:, None]
    turned = (mixing.T @ turned).flatten(1)
    turned = shrink_classes(turned, noise, proportions, groups.flatten()) if units else turned
    rows = (mixing @ turned.unflatten(1, (units, view.width)) @ directions.T).flatten(1)
    return usual + torch.cat([rows, shrink_classes(rest, noise, proportions) if rest.numel() else rest], 1)


def _filtered_maps(means: Tensor, noise: Tensor, proportions: Tensor, examples: Tensor) -> Tensor:
    """Along the channels' principal directions, and in the cosine spectrum of the places."""
    _, channels, grid, _ = examples.shape
    directions = _directions(examples.permute(0, 2, 3, 1).flatten(0, 2))
    basis = cosine_basis(grid).double()
    turned = directions.T @ means.view(-1, channels, grid * grid)
    spectra = basis @ turned.unflatten(2, (grid, grid)) @ basis.T
    groups = spectral_groups(_ranks(channels), grid)
    spectra = shrink_classes(spectra.flatten(1), noise, proportions, groups).view_as(spectra)
    return (directions @ (basis.T @ spectra @ basis).flatten(2)).flatten(1)


def _directions(rows: Tensor) -> Tensor:
    """The rows' principal directions, a column each, largest first."""
    return torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.flip(1)


def _ranks(count: int) -> Tensor:
    return (torch.arange(count) + _FIRST_GROUP).log2().long()
