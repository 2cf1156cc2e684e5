"""What the prompts aim at: the release's means with most of their noise removed, and the loss against them."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vpntk_dist.classifier.rounds import WAVELETS
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.fitting.denoise import cosine_basis, shrink_classes, spectral_groups
from vpntk_dist.engine.objective import ImageObjective
from vpntk_dist.engine.prompts import Context
from vpntk_dist.engine.views import unit
from vpntk_dist.methods.images.estimates import Estimates
from vpntk_dist.methods.vpntk.painting import JITTER_NOISE, Painting, jittered, roughness
from vpntk_dist.methods.vpntk.rounds import COVARIANCE, FEATURES, NTK, POSITIONS, TEXTURES
from vpntk_dist.release.recipe import PIXELS
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer

#: Directions are ranked, and filtered in groups that double in size. The first group has this many.
_FIRST_GROUP = 8
#: The draws from each class's Gaussian that give its expected NTK.
_NTK_DRAWS = 256
#: Stands in for the weight of a class that a block lacks.
_TINY = 1e-12


@dataclass(frozen=True)
class Aim:
    """The terms of the loss. Saved with each model, so that its samples never change."""

    #: Of the distance between a block's class means and the released ones, by view.
    weights: dict[str, float] = field(default_factory=lambda: {TEXTURES: 6, POSITIONS: 1, WAVELETS: 1.5, NTK: 1})
    #: Of each image's cosine with its own target.
    target: float = 1.0
    #: Of each image's cosine with its class's mean textures.
    likeness: float = 1.0
    #: How far targets lie from their class's mean, beside real features.
    spread: float = 0.8
    #: Multiplies how each class differs from all. Another network sees only part of what the descent puts in.
    guidance: float = 1.3
    #: Draws each image towards its class's mean positions. It is multiplied by how aligned the real images are.
    pull: float = 8.0
    #: Of the total variation, in units of the image's contrast.
    smoothness: float = 0.02
    #: The largest zoom and shift of what the extractor is shown, as parts of the side.
    jitter: float = 0.04
    #: The deviation of the grain that is added to it, in units of the image's contrast.
    grain: float = 0.2


class Goal(nn.Module):
    """One site's estimates. Each site has centres of its own, so their means cannot be added."""

    #: The site's part of each class.
    shares: Tensor
    alignment: Tensor
    #: The symmetric root of the features' covariance within classes, in the directions that stand above the noise.
    root: Tensor

    def __init__(self, classes: int, widths: dict[str, int]) -> None:
        super().__init__()
        self.register_buffer("shares", torch.ones(classes))
        self.register_buffer("alignment", torch.zeros(()))
        self.register_buffer("root", torch.zeros(widths[FEATURES], widths[FEATURES]))
        for view, width in widths.items():
            self.register_buffer(view, torch.zeros(classes, width))

    def mean(self, view: str) -> Tensor:
        return self.get_buffer(view)

    def read(self, site: Release, whole: Release, examples: Tensors, feature_map: FeatureMap) -> None:
        """`examples` are the views' signals of some starting images, which show the directions that images vary in."""
        self.shares.copy_(site.counts() / sum(other.counts() for other in whole.sources))
        self.alignment.fill_(alignment(site))
        self.root.copy_(_covariance_root(site))
        self.mean(WAVELETS).copy_(_filtered(site, WAVELETS))
        self.mean(POSITIONS).copy_(_filtered_maps(site, POSITIONS, examples[POSITIONS]))
        for view in (FEATURES, TEXTURES):
            self.mean(view).copy_(_filtered(site, view, _directions(examples[view])))
        expected = self._expected_ntk(feature_map)
        means, noise = site.mean(NTK)
        self.mean(NTK).copy_(expected + shrink_classes(means - expected, noise, site.proportions()))

    def guide(self, views: Iterable[str], proportions: Tensor, guidance: float) -> None:
        """Move each class's means away from those of all images."""
        for means in map(self.mean, views):
            centre = proportions.float() @ means
            means.copy_(centre + guidance * (means - centre))

    def targets(self, labels: Tensor, noise: Tensor, spread: float) -> Tensor:
        """Unit vectors from each class's Gaussian. Real rows have norm 1, so a long mean leaves them little room."""
        means = self.mean(FEATURES)[labels]
        room = (1 - means.square().sum(1, keepdim=True)).clamp_min(0).sqrt()
        return unit(means + spread * room * (noise @ self.root))

    def _expected_ntk(self, feature_map: FeatureMap) -> Tensor:
        """The NTK's class means if the features were Gaussian. The release corrects them as far as its noise allows."""
        spec = feature_map.recipe.view(NTK)
        labels = torch.arange(len(self.shares)).repeat(_NTK_DRAWS)
        rows = self.targets(labels, torch.randn(len(labels), len(self.root)), spread=1)
        device = feature_map.compute.device
        weights = torch.full((len(labels),), 1 / _NTK_DRAWS, device=device)
        return feature_map.sums([spec], {spec.signal: rows.to(device)}, labels.to(device), weights)[NTK].cpu()


def alignment(site: Release) -> float:
    """The norm of the mean layout: near 0 where things have no fixed places, and 0.4 to 0.6 for faces and X-rays."""
    return float(Estimates(site).centre.norm())


def _directions(rows: Tensor) -> Tensor:
    """The rows' principal directions, a column each, largest first."""
    rows = rows.double()
    return torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)


def _ranks(count: int) -> Tensor:
    return (torch.arange(count) + _FIRST_GROUP).log2().long()


def _filtered(site: Release, view: str, directions: Tensor | None = None) -> Tensor:
    """Wiener's filter, along `directions` if the coordinates are not ranked already.

    The noise is the same in every direction, and the signal lies in the first few.
    """
    means, noise = site.mean(view)
    groups = _ranks(means.shape[1])
    if directions is None:
        return shrink_classes(means, noise, site.proportions(), groups)
    return shrink_classes(means @ directions, noise, site.proportions(), groups) @ directions.T


def _filtered_maps(site: Release, view: str, examples: Tensor) -> Tensor:
    """The same for maps: along the channels' principal directions, and in the cosine spectrum of the positions."""
    means, noise = site.mean(view)
    _, channels, grid, _ = examples.shape
    directions = _directions(examples.permute(0, 2, 3, 1).flatten(0, 2))
    basis = cosine_basis(grid).double()
    turned = directions.T @ means.view(-1, channels, grid * grid)
    spectra = basis @ turned.unflatten(2, (grid, grid)) @ basis.T
    groups = spectral_groups(_ranks(channels), grid)
    spectra = shrink_classes(spectra.flatten(1), noise, site.proportions(), groups).view_as(spectra)
    return (directions @ (basis.T @ spectra @ basis).flatten(2)).flatten(1)


def _covariance_root(site: Release) -> Tensor:
    second, noise = site.mean(COVARIANCE)
    values, vectors = torch.linalg.eigh(unpack_outer(second[0]))
    # Noise alone gives eigenvalues up to 2·reach, and shows a true value v > reach as v + reach² / v.
    reach = float(noise) * math.sqrt(len(values) / 2)
    true = (values + (values.square() - 4 * reach**2).clamp_min(0).sqrt()) / 2
    true = torch.where(values > 2 * reach, true, 0)
    true = true / true.sum().clamp_min(1)
    return vectors * true.sqrt() @ vectors.T


def site_maps(context: Context) -> list[FeatureMap]:
    """The feature map of each site of a release. They share the extractors."""
    shared = context.feature_map
    maps = []
    for site in context.release.sites:
        own = FeatureMap(shared.recipe, shared.classes, shared.compute)
        own.extractor = shared.extractor
        if shared.second_layers:
            own.second_extractor = shared.second_extractor
        own.adapt_all(site)
        maps.append(own)
    return maps or [shared]


class Loss(ImageObjective):
    """The formula's L. The embedding holds sums over rows, so it can be added over micro-batches and ranks."""

    def __init__(self, goals: Sequence[Goal], aim: Aim, painting: Painting, context: Context) -> None:
        super().__init__()
        self.aim = aim
        # In a list, so that their buffers are not taken for a checkpoint's.
        self.sites = list(zip(goals, site_maps(context), strict=True))
        self.shared = context.feature_map
        self.surrogate = context.settings.surrogate
        recipe = context.release.recipe
        self.specs = [recipe.view(view) for view in (FEATURES, *aim.weights)]
        self.noise_sizes = [len(goals[0].root), JITTER_NOISE, painting.side**2]

    def embed(self, images: Tensor, labels: Tensor, noise: Tensor, weights: Tensor) -> Tensor:
        """[classes, …]: the class's weight, its rows' own terms, and what its sums lack of the released means."""
        target_noise, jitter, grain = noise[:, -sum(self.noise_sizes) :].split(self.noise_sizes, 1)
        known = self._signals(images, jitter, grain)
        members = F.one_hot(labels, self.shared.classes).T * weights
        class_weights = members.sum(1, keepdim=True)
        own = members @ (self.aim.smoothness * roughness(images))
        residuals = []
        for goal, feature_map in self.sites:
            signals = feature_map.derive(known, signal_names(self.specs))
            features, *matched = self.specs
            targets = goal.targets(labels, target_noise, self.aim.spread)
            misses = 1 - torch.linalg.vecdot(signals[features.signal], targets)
            own = own + goal.shares * self.aim.target * (members @ misses)
            sums = feature_map.sums(matched, signals, labels, weights, surrogate=self.surrogate)
            if POSITIONS in sums:
                agreement = torch.linalg.vecdot(sums[POSITIONS], goal.mean(POSITIONS))
                own = own - goal.shares * self.aim.pull * goal.alignment * agreement
            if TEXTURES in sums:
                likeness = torch.linalg.vecdot(sums[TEXTURES], unit(goal.mean(TEXTURES)))
                own = own - goal.shares * self.aim.likeness * likeness
            for view, weight in self.aim.weights.items():
                residual = sums[view] - class_weights * goal.mean(view)
                residuals.append(residual * (weight * goal.shares[:, None]).sqrt())
        return torch.cat([class_weights, own[:, None], *residuals], 1)

    def forward(self, embedding: Tensor) -> Tensor:
        class_weights, own, residuals = embedding.tensor_split([1, 2], 1)
        distances = residuals.square().sum(1, keepdim=True) / class_weights.detach().clamp_min(_TINY)
        return (own + distances).sum()

    def _signals(self, images: Tensor, jitter: Tensor, grain: Tensor) -> Tensors:
        """The extractor sees each image moved and grainy, or a prompt would learn to fool that one network."""
        shared = self.shared
        moves = self.aim.jitter * (2 * torch.special.ndtr(jitter) - 1)
        seen = jittered(images, moves, self.aim.grain * grain, shared.extractor.side)
        # On a CPU, the fused attention's backward pass takes longer on so few tokens than all the products do.
        with sdpa_kernel(SDPBackend.MATH) if images.device.type == "cpu" else nullcontext():
            deep = shared.signals(seen, [*shared.layers, TEXTURES])
        return deep | shared.signals(images, [PIXELS, WAVELETS])
