"""The loss: the sum of what each view asks, which has one form for every layer of every extractor at every side.

It is cut into passes: the views that one extractor gives at one side.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vpntk_dist.classifier.views import Centred
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.signals import taps
from vpntk_dist.methods.vpntk.aims import Block, MapAim, RowAim
from vpntk_dist.methods.vpntk.goal import Estimate, matched_views
from vpntk_dist.methods.vpntk.tuning import Tuning
from vpntk_dist.release.recipe import PIXELS, ViewSpec


class Site:
    """One site's part of the loss. A release that was not merged has one."""

    def __init__(
        self, feature_map: FeatureMap, estimates: Mapping[str, Estimate], counts: Tensor, totals: Tensor, tuning: Tuning
    ) -> None:
        """`counts` are the sizes of its classes, and `totals` those of all sites together."""
        self.feature_map = feature_map
        self.shares = counts / totals
        self.aims: dict[str, MapAim | RowAim] = {}
        for view, estimate in estimates.items():
            terms = estimate, counts / counts.sum(), tuning
            signal = feature_map.maker(feature_map.recipe.view(view).signal)
            if isinstance(signal, Centred):
                self.aims[view] = RowAim(*terms, signal)
            else:
                self.aims[view] = MapAim(*terms, feature_map.views[view])


@dataclass(frozen=True)
class Pass:
    role: str
    side: int
    views: Sequence[ViewSpec]
    sites: Sequence[Site]

    @property
    def feature_map(self) -> FeatureMap:
        return self.sites[0].feature_map

    @property
    def is_convolutional(self) -> bool:
        return self.feature_map.extractor_of(self.role).is_convolutional

    def loss(self, images: Tensor, labels: Tensor, leanings: Tensor) -> Tensor:
        """Of images [n, 1 or 3, side, side]."""
        names = [self.sites[0].aims[view.name].signal for view in self.views]
        with fastest_attention(images.device):
            signals = self.feature_map.derive({PIXELS: images}, names)
        members = (labels == torch.arange(self.feature_map.classes, device=labels.device)[:, None]).float()
        block = Block(labels, members, members / members.sum(1, keepdim=True).clamp_min(1), leanings)
        losses = []
        for site in self.sites:
            aims = [site.aims[view.name] for view in self.views]
            losses.append(torch.stack([aim.loss(signals[aim.signal], block) for aim in aims]) @ site.shares[labels])
        return torch.cat(losses).sum()


def fastest_attention(device: torch.device) -> AbstractContextManager[object]:
    """On so few tokens, a CPU's fused attention takes longer for its backward pass than all the products do."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else nullcontext()


def passes(sites: Sequence[Site]) -> list[Pass]:
    feature_map = sites[0].feature_map
    views: dict[tuple[str, int], list[ViewSpec]] = {}
    for spec in matched_views(feature_map):
        tap, *_ = taps([spec.signal], feature_map.recipe.signals)
        views.setdefault((tap.role, feature_map.side_of(tap)), []).append(spec)
    return [Pass(role, side, own, sites) for (role, side), own in sorted(views.items())]
