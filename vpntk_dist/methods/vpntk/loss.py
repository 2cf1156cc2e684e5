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
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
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
            signal = feature_map.maker(feature_map.recipe.view(view).signal)
            terms = estimate, counts / counts.sum(), tuning
            self.aims[view] = RowAim(*terms, signal) if isinstance(signal, Centred) else MapAim(*terms)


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
        shared = self.feature_map
        names = signal_names(self.views)
        with fastest_attention(images.device):
            known = shared.derive({PIXELS: images}, shared.nearest(names, 0))
        members = (labels == torch.arange(shared.classes, device=labels.device)[:, None]).float()
        counts = members.sum(1, keepdim=True).clamp_min(1)
        block = Block(labels, members / counts, leanings)
        weights = 1 / counts[labels, 0]
        losses = []
        for site in self.sites:
            signals = known | site.feature_map.derive(known, names)
            means = site.feature_map.sums(self.views, signals, labels, weights)
            aims = [site.aims[view] for view in means]
            of_classes = torch.stack([aim.of_classes(own) for aim, own in zip(aims, means.values(), strict=True)])
            of_images = [aim.of_images(signals, block) for aim in aims if isinstance(aim, RowAim)]
            losses.append(torch.stack([*(of_classes @ members), *of_images]) @ site.shares[labels])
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
