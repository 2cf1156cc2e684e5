"""The distance between the synthetic embedding and the released one."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vpntk_dist.common.registry import VIEWS
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.release.release import Release

#: Keeps the cosine of an embedding of zeros finite.
_TINY = 1e-30


class Objective(nn.Module):
    """Embeddings are by view: sums over a class divided by the size of the whole set, as in the paper.

    Every rank computes the same loss on the same all-reduced embedding. A subclass may keep state in buffers and
    change it in `update`, such as a critic. Checkpoints include it.
    """

    target: Tensor
    scale: Tensor

    def __init__(self, targets: Tensors, weights: Mapping[str, float], loss: str) -> None:
        """`targets` are [groups, dim] for each view that is matched."""
        super().__init__()
        self.shapes = {name: target.shape for name, target in targets.items()}
        self.loss = loss
        scale = torch.cat([torch.full((t.numel(),), weights[name] ** 0.5) for name, t in targets.items()])
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("target", torch.cat([t.flatten() for t in targets.values()]).float(), persistent=False)

    def flatten(self, sums: Tensors, parts: int) -> Tensor:
        """[parts, numbers], in the order of the target."""
        return torch.cat([sums[name].view(parts, -1) for name in self.shapes], 1)

    def forward(self, embedding: Tensor) -> Tensor:
        first, *rest = ((embedding - self.target) * self.scale).unbind()
        distance = first @ (rest[0] if rest else first)
        if self.loss == "mmd":
            return distance
        # From dot products, which take far fewer passes over a long embedding than `cosine_similarity` does.
        error = (first + rest[0]) / 2 if rest else first
        target = self.target * self.scale
        target_square = target @ target
        along = error @ target
        error_square = error @ error if rest else distance
        embedding_square = target_square + 2 * along + error_square
        cosine = 1 - (target_square + along) * (target_square * embedding_square).clamp_min(_TINY).rsqrt()
        return cosine if self.loss == "cosine" else (distance + cosine) / 2

    def update(self, embedding: Tensor) -> None:
        """Called with each step's embedding, after its loss has been differentiated."""


def released_targets(release: Release, means: Tensors | None = None) -> Tensors:
    """Every view that a prompt can match. `means` replaces some noisy means, as with denoised ones."""
    targets = {}
    for view in release.recipe.views:
        if VIEWS.load(view.kind).matched:
            mean = (means or {}).get(view.name, release.mean(view.name)[0])
            targets[view.name] = mean * release.proportions(view.name)[:, None]
    return targets


def shares(release: Release) -> dict[str, float]:
    """Weights under which every coordinate has the same noise."""
    return {view.name: view.share for view in release.recipe.views}
