"""The loss, which has one form for every view of every extractor at every side:

    L = Σ_views Σ_classes (n_y · ‖mean of the view over the block's n_y images of class y − its goal‖²
                           + w · Σ_images ‖the image's own row − the class's mean row‖²)

Positions are long rows of norm 1, for which the second term is the same as a longer goal, and is computed so.
It is cut into passes: the views that one extractor gives at one side.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.signals import taps
from vpntk_dist.methods.vpntk.goal import Home, matched_views
from vpntk_dist.release.recipe import PIXELS, ViewSpec


@dataclass(frozen=True)
class Site:
    """What one site's part of the loss needs. A release that was not merged has one."""

    feature_map: FeatureMap
    #: [classes, 1]: its part of each class.
    shares: Tensor
    #: By view, [classes, dim].
    goals: Tensors
    #: By view, for those of centred rows.
    homes: dict[str, Home]


@dataclass(frozen=True)
class Pass:
    role: str
    side: int
    views: Sequence[ViewSpec]
    sites: Sequence[Site]
    #: The steepness of the sigmoid that stands in for an NTK's mask in the backward pass.
    surrogate: float

    @property
    def is_convolutional(self) -> bool:
        return self.sites[0].feature_map.extractor_of(self.role).is_convolutional

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Of images [n, 1 or 3, side, side]."""
        shared = self.sites[0].feature_map
        names = signal_names(self.views)
        with fastest_attention(images.device):
            known = shared.derive({PIXELS: images}, shared.nearest(names, 0))
        weights = images.new_ones(len(images))
        counts = (labels == torch.arange(shared.classes, device=labels.device)[:, None]).float().sum(1, keepdim=True)
        distances = []
        strays = []
        for site in self.sites:
            signals = site.feature_map.derive(known, names)
            sums = site.feature_map.sums(self.views, signals, labels, weights, surrogate=self.surrogate)
            for view, own in sums.items():
                misses = own.addcmul(counts, site.goals[view], value=-1)
                distances.append(site.shares * misses.square().sum(1, keepdim=True))
                if home := site.homes.get(view):
                    strays.append(home.weights[labels] @ (known[home.signal] - home.rows[labels]).square().sum(1))
        return torch.stack([(torch.stack(distances) / counts.clamp_min(1)).sum(), *strays]).sum()


def fastest_attention(device: torch.device) -> AbstractContextManager[object]:
    """On so few tokens, a CPU's fused attention takes longer for its backward pass than all the products do."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else nullcontext()


def passes(sites: Sequence[Site], surrogate: float) -> list[Pass]:
    feature_map = sites[0].feature_map
    views: dict[tuple[str, int], list[ViewSpec]] = {}
    for spec in matched_views(feature_map):
        tap, *_ = taps([spec.signal], feature_map.recipe.signals)
        views.setdefault((tap.role, feature_map.side_of(tap)), []).append(spec)
    return [Pass(role, side, own, sites, surrogate) for (role, side), own in sorted(views.items())]
