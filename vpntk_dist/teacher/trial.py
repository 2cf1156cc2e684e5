"""The teacher's rounds on rows in memory, with seeded noise. A trial is for forecasts: it gives no privacy."""

from dataclasses import replace

import torch
from torch import Tensor

from vpntk_dist.common.tensors import Tensors
from vpntk_dist.embedding.feature_map import FeatureMap, signal_names
from vpntk_dist.embedding.recipe import COUNT, Recipe
from vpntk_dist.embedding.release import Release
from vpntk_dist.teacher.plan import ROWS, design_of


def teacher_only(recipe: Recipe) -> Recipe:
    """The recipe without the views that its teacher does not read. The others keep their shares."""
    read = {COUNT, *(view for part in design_of(recipe).parts for view in (*part.means, part.outer))}
    return replace(recipe, views=tuple(view for view in recipe.views if view.name in read or view.signal == ROWS))


@torch.no_grad()
def try_teacher(
    feature_map: FeatureMap, blank: Release, signals: Tensors, labels: Tensor, units: Tensor, seed: int = 0
) -> Release:
    """What `blank` might hold, if each of these rows stood for so many `units`."""
    recipe, release = feature_map.recipe, replace(blank, sums={}, memo={})
    known, noise, most = dict(signals), torch.Generator().manual_seed(seed), float(units.max())
    for round in recipe.rounds:
        specs = recipe.views_of(round)
        feature_map.adapt(release, round)
        known |= feature_map.derive(known, signal_names(specs))
        for name, sums in feature_map.sums(specs, known, labels, units / most).items():
            exact = sums.cpu().double() * most * recipe.view(name).scale
            release.sums[name] = exact + release.noise_std * torch.randn(exact.shape, generator=noise)
    return release
